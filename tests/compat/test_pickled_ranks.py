"""Pickled sharded tensors still record the ranks of their job."""

import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import Shard, distribute_tensor

from paraminit._compat import pickled_ranks
from paraminit.weights.files import File
from paraminit.weights.safe_unpickle import Inert, load_inert
from tests.ranks import run_ranks


def recorded(folder):
    meshes = {
        "default group": dist.init_device_mesh("cpu", (2,)),
        "stage": dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"],
        "other group": dist.DeviceMesh.from_group(dist.new_group([0, 1]), "cpu"),
    }
    state = {key: distribute_tensor(torch.ones(2), m, [Shard(0)]) for key, m in meshes.items()}
    state["sharded"] = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 2)
    torch.save(state, path := folder / f"{dist.get_rank()}.pt")
    state = load_inert(File(path))
    found = {key: pickled_ranks.of_dtensor(state[key], Inert.attributes) for key in meshes}
    return found | {"sharded": pickled_ranks.of_sharded_tensor(state["sharded"], Inert.attributes)}


def test_a_pickled_tensor_has_the_size_of_its_job(tmp_path):
    assert run_ranks(2, recorded, tmp_path)[0] == {
        "default group": (2, True, {0, 1}),
        "stage": (2, True, set()),
        "other group": (2, False, {0, 1}),
        "sharded": (2, True, {0, 1}),
    }
