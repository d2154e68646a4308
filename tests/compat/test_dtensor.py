"""What is private in DTensor, meshes and FSDP2's registry is still where it was."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from paraminit import tape
from paraminit._compat import torch_dist
from paraminit.modules.snapshot import snapshot
from paraminit.ranks.dtensor import local
from tests.compat.test_frames import linear, mesh  # noqa: F401
from tests.oracle import lazily
from tests.ranks import run_ranks


def test_a_shard_knows_whether_it_was_sent_or_is_the_ranks_own(mesh):  # noqa: F811
    def history(make, placement, **options):
        weight = lazily(linear).weight.detach()
        return tape.History(local(make(weight, mesh, [placement], **options)))

    sent = history(distribute_tensor, Shard(0))
    assert sent.sent_over == (mesh.get_group(),) and not sent.is_part
    assert not history(distribute_tensor, Shard(0), src_data_rank=1).sent_over
    assert history(DTensor.from_local, Shard(0)).is_part
    assert not history(DTensor.from_local, Replicate()).is_part


def meshes_and_fsdp2_state():
    root = init_device_mesh("cpu", (1, 1), mesh_dim_names=("a", "b"))
    assert torch_dist.root_mesh(root["b"]) is root is torch_dist.root_mesh(root)
    nameless = init_device_mesh("cpu", (1,))
    with torch_dist.with_dimension_names(nameless):
        assert nameless.mesh_dim_names == ("split_0",)
    assert nameless.mesh_dim_names is None and nameless in {init_device_mesh("cpu", (1,))}

    restore = snapshot([module := torch.nn.Linear(2, 2)])
    fully_shard(module)
    restore()
    with pytest.raises(AssertionError, match="more than once"):
        fully_shard(module)
    restore()
    torch_dist.forget_fsdp2_state(module)
    fully_shard(module)


def test_a_mesh_knows_its_root_and_fsdp2_can_forget_a_module():
    run_ranks(1, meshes_and_fsdp2_state)
