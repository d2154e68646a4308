import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paraminit
from paraminit import is_lazy, materialize, shard
from tests.loading.common import Net, loaded_plainly, state_of, trained
from tests.loading.test_libraries import adapted, llava, mixtral
from tests.oracle import assert_same, cast, lazily, llama, plainly
from tests.ranks import run_ranks
from tests.weights.common import bytes_read
from tests.zero import quick_deepspeed, zero_config

ZERO3 = zero_config(3)


def assert_partitions_same(model, plain):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_same(model, plain)


def grown(state):
    """What `on_mismatch="overlap"` makes of a `Net` with a smaller vocabulary."""
    expected = loaded_plainly(Net, {k: v for k, v in state.items() if v.shape != (7, 6)})
    expected.embed.weight.data[:7] = state["embed.weight"]
    return expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save_file(state_of(trained(), without=("head", "embed")), folder / "partial.safetensors")
    torch.save(state_of(trained(lambda: Net(vocab=7))), folder / "small.pt")
    for build in (mixtral, llava, llama):
        trained(build).save_pretrained(folder / build.__name__)
    trained(lambda: adapted(llama()), seed=5).save_pretrained(folder)
    return folder


def fsdp2(folder):
    partial = state_of(trained(), without="head")
    model = shard(lazily(Net, dtype=torch.bfloat16))
    report = materialize(model, weights=folder / "partial.safetensors")
    assert_same(model, loaded_plainly(lambda: cast(Net(), torch.bfloat16), partial))
    assert report["embed.weight"].source == "partial.safetensors: decoder.weight"

    for model in (shard(lazily(Net)), shard(plainly(Net))):
        materialize(model, weights=folder / "small.pt", on_mismatch="overlap")
        assert_same(model, grown(torch.load(folder / "small.pt")))

    for build in (mixtral, llava):
        materialize(model := shard(lazily(build)), weights=folder / build.__name__, strict=True)
        assert_same(model, trained(build))

    layers = [folder / "llama", folder / "tuned"]
    materialize(expected := adapted(llama()), weights=layers)
    materialize(model := shard(adapted(lazily(llama))), weights=layers, strict=True)
    assert_same(model, expected)

    def stored(model):
        model.requires_grad_(False)
        paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
        return model

    materialize(model := shard(stored(lazily(llama))), weights=folder / "llama", strict=True)
    assert_same(model, stored(trained(llama)))

    # A forward pass leaves the root's parameters gathered.
    materialize(model := shard(lazily(llama)))
    tokens = torch.arange(4)[None]
    with torch.no_grad():
        model(tokens)
    model.unshard()
    materialize(model, weights=folder / "llama", strict=True)
    assert torch.equal(model(tokens).logits, trained(llama)(tokens).logits)


def test_fsdp2_on_uneven_shards(folder):
    run_ranks(3, fsdp2, folder)


def one_bad_copy(folder, scratch):
    quick_deepspeed()
    rank = dist.get_rank()
    path = shutil.copy(folder / "partial.safetensors", scratch / f"copy{rank}.safetensors")
    if rank == 1:
        path.write_bytes(path.read_bytes()[:-1])
    for model, options in ((shard(lazily(Net)), {}), (lazily(Net), {"deepspeed": ZERO3})):
        with pytest.raises(RuntimeError, match=r"copy1.safetensors.*truncated"):
            materialize(model, weights=path, **options)
        assert all(map(is_lazy, model.parameters()))
        materialize(model, weights=folder / "partial.safetensors", **options)
        assert_partitions_same(model, loaded_plainly(Net, state_of(trained(), without="head")))


def test_a_file_that_is_bad_on_one_rank_is_refused_on_all_and_a_second_try_works(folder, tmp_path):
    run_ranks(2, one_bad_copy, folder, tmp_path, timeout=120)


def zero3_and_fsdp1(folder):
    quick_deepspeed()
    small = torch.load(folder / "small.pt")
    materialize(partitioned := lazily(Net), deepspeed=ZERO3)
    for model in (lazily(Net), plainly(Net), partitioned):
        materialize(model, weights=folder / "small.pt", on_mismatch="overlap", deepspeed=ZERO3)
        assert_partitions_same(model, grown(small))
    materialize(model := lazily(mixtral), weights=folder / "mixtral", deepspeed=ZERO3)
    assert_partitions_same(model, trained(mixtral))

    stage2 = {**ZERO3, "zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    materialize(model := lazily(llama), weights=folder / "llama", deepspeed=stage2)
    assert_same(model, cast(trained(llama), torch.bfloat16))

    options = {"weights": folder / "small.pt", "on_mismatch": "overlap", "use_orig_params": True}
    for model in (lazily(Net), plainly(Net)):
        wrapper = paraminit.shard_fsdp1(model, **options)
        with FullyShardedDataParallel.summon_full_params(wrapper):
            found = {
                k.replace("_fsdp_wrapped_module.", ""): v for k, v in wrapper.named_parameters()
            }
            assert all(torch.equal(found[k], v) for k, v in grown(small).named_parameters())
        with pytest.raises(RuntimeError, match="shard_fsdp1"):
            materialize(wrapper, weights=small)


def test_deepspeed_and_fsdp1(folder):
    run_ranks(2, zero3_and_fsdp1, folder)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6))


def save_sharded(folder):
    dcp.save({"model": shard(trained(mlp)).state_dict(), "step": 3}, checkpoint_id=folder)


def load_in_two_dimensions(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = shard(parallelize_module(lazily(mlp), mesh["tp"], plan), mesh=mesh["dp"])
    materialize(model, weights=folder, strict=True)
    assert_same(model, trained(mlp))


def test_a_distributed_checkpoint_of_three_ranks_loads_under_fsdp_and_tensor_parallelism(tmp_path):
    run_ranks(3, save_sharded, tmp_path)
    run_ranks(4, load_in_two_dimensions, tmp_path)


def wide_mixtral():
    config = mixtral().config
    config.hidden_size, config.intermediate_size, config.num_local_experts = 128, 256, 16
    config.vocab_size = 96  # `shard` would cut 101 rows by columns, and short rows are read whole
    return type(mixtral())(config)


def one_of_sixteen(folder):
    dist.init_process_group("fake", rank=5, world_size=16)
    for _ in range(2):  # the first pass imports, which reads files too
        model = shard(lazily(wide_mixtral))
        before = bytes_read()
        materialize(model, weights=folder, strict=True)
    count = bytes_read() - before
    for name, tensor in trained(wide_mixtral).named_parameters():
        assert torch.equal(model.get_parameter(name).to_local(), tensor.chunk(16)[5]), name
    return count


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
def test_one_rank_of_sixteen_reads_a_sixteenth_of_merged_experts(tmp_path):
    trained(wide_mixtral).save_pretrained(tmp_path)
    (count,) = run_ranks(1, one_of_sixteen, tmp_path, backend=None)
    assert count < 1.1 * (tmp_path / "model.safetensors").stat().st_size / 16
