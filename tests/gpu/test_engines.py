"""Each engine, and each way to load, on GPUs."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paraminit
from paraminit import materialize, shard
from tests.gpu import RANKS, own_gpu
from tests.gpu.common import (
    CPU,
    assert_holds,
    assert_trains,
    checkpoint_of,
    joined,
    launched,
    lazy,
    llama,
    mesh,
    needs,
    rank,
    stock_shard,
    world_size,
)
from tests.oracle import cast

LAUNCH = Path(__file__).parents[2] / "launch"


@launched
def test_a_gpu_holds_its_shard_only():
    def build():
        return llama(hidden_size=256, intermediate_size=688, vocab_size=8000)

    materialize(model := shard(lazy(build)), threads=2)
    assert torch.cuda.max_memory_allocated() < 1.1 * 4 * model.num_parameters() / world_size()
    assert_holds(model, build())


@launched
def test_worker_threads_fill_the_ranks_gpu():
    """Their current device is 0 on every rank."""

    def build():
        torch.manual_seed(0)
        return nn.Linear(1024, 2048)

    materialize(model := shard(lazy(build)), threads=3)
    assert_holds(model, build())


@joined
@pytest.mark.parametrize("device", [None, "cuda"])
def test_stock_fully_shard_on_a_given_mesh(device):
    materialize(model := stock_shard(lazy(device=device), mesh=mesh()))
    assert_trains(model, llama())


@joined
def test_the_contexts_dtype():
    materialize(model := shard(lazy(device="cuda", dtype=torch.bfloat16)))
    assert_trains(model, cast(llama(), torch.bfloat16), tolerance=2e-2)


@pytest.mark.parametrize(
    "group",
    [pytest.param("own", marks=launched), pytest.param("nccl", marks=joined)],
)
def test_offloaded_shards_are_pinned(group):
    materialize(model := shard(lazy(), offload_policy=CPUOffloadPolicy()))
    assert all(parameter.to_local().is_pinned() for parameter in model.parameters())
    assert_trains(model, llama(), parameters_on=CPU)


@launched
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp1(offload):
    model = paraminit.shard_fsdp1(lazy(), use_orig_params=True, cpu_offload=CPUOffload(offload))
    assert_trains(model, llama(), parameters_on=CPU if offload else None)


@joined
def test_tensor_parallel():
    model, tokens, ranks = lazy(), torch.arange(8)[None], mesh()
    columns = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, ranks, columns | {"down_proj": RowwiseParallel()})
    materialize(model)
    assert_holds(model, llama())
    logits = model(tokens.cuda()).logits.cpu()
    torch.testing.assert_close(logits, llama()(tokens).logits, rtol=1e-4, atol=1e-5)


@joined
def test_ranks_with_different_seeds_follow_the_first():
    torch.manual_seed(rank())
    materialize(model := shard(lazy(lambda: llama(seed=None))))
    assert_trains(model, llama())


@joined
def test_when_one_rank_fails_all_can_try_again(tmp_path):
    model, missing = shard(lazy()), tmp_path / "missing.safetensors"
    weights = missing if rank() == world_size() - 1 else checkpoint_of(llama(), tmp_path)
    with pytest.raises(Exception, match=missing.name):
        materialize(model, weights=weights)
    materialize(model)
    assert_trains(model, llama())


@joined
@pytest.mark.parametrize("source", ["file", "bfloat16_file", "state_dict", "dcp"])
def test_shards_are_loaded_from(source, tmp_path):
    plain = llama(1).bfloat16() if source == "bfloat16_file" else llama(1)
    weights = checkpoint_of(plain, tmp_path)
    if source == "state_dict":
        weights = llama(1).cuda().state_dict()
    if source == "dcp":
        dcp.save(shard(llama(1)).state_dict(), checkpoint_id=(weights := tmp_path / "dcp"))
    materialize(model := shard(lazy()), weights=weights)
    (expected := llama()).load_state_dict(plain.state_dict())
    assert_trains(model, expected)


@joined
@pytest.mark.parametrize("target", ["whole", "fsdp1", "filled_shards"])
def test_a_file_is_loaded_into(target, tmp_path):
    weights = checkpoint_of(llama(1), tmp_path)
    if target == "fsdp1":
        model = paraminit.shard_fsdp1(lazy(), use_orig_params=True, weights=weights)
    else:
        model = lazy(device="cuda") if target == "whole" else shard(llama())
        materialize(model, weights=weights)
    assert_holds(model, llama(1))


@launched
@pytest.mark.parametrize(
    "flags",
    [
        *(f"--engine {engine}" for engine in ("fsdp2", "fsdp1", "ddp", "ddp --bf16")),
        *(f"--engine {engine}" for engine in ("hsdp", "fsdp2-tp") if RANKS > 1),
        "--checkpoints {tmp}/saves --export {tmp}/export",
        pytest.param("--lora 4 --config {launch}/configs/lora-fp8.yaml", marks=needs("peft")),
    ],
)
def test_the_training_script_runs(flags, tmp_path):
    sys.path.insert(0, str(LAUNCH))
    import train

    words = [word.format(tmp=tmp_path, launch=LAUNCH) for word in flags.split()]
    train.main(["--model", "tiny", "--steps", "2", *words])
    assert torch.cuda.max_memory_allocated(own_gpu())
