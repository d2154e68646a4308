"""Ranks must have been given the same checkpoint, wherever each keeps its copy."""

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from paraminit import (
    InitContext,
    RankMismatchError,
    WeightsError,
    is_lazy,
    load,
    materialize,
    shard,
)
from paraminit.weights import identity
from tests.loading.common import Net, state_of, trained
from tests.loading.test_order import NEEDING_WEIGHTS, redraw, tied
from tests.loading.test_ranks import ZERO3, assert_partitions_same
from tests.oracle import assert_same, lazily, llama, module
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed


def loading(model, weights):
    if weights is not None:
        load(model, weights)
    return model


def by_hand(path):
    with InitContext(lazy=True):
        model = Net()
        model.load_state_dict(load_file(path))
    return model


def filled(model, **options):
    materialize(model, **options)
    return model


def ways_to_load(weights):
    """Each gives a model, and what `materialize` is then called with."""
    yield shard(lazily(Net)), {"weights": weights}
    yield lazily(Net), {"weights": weights, "group": dist.group.WORLD}
    yield lazily(Net), {"weights": weights, "deepspeed": ZERO3}
    yield shard(loading(lazily(Net), weights)), {}
    yield loading(lazily(Net), weights), {"deepspeed": ZERO3}
    yield loading(shard(lazily(Net)), weights), {}
    if not isinstance(weights, dict | None):
        yield shard(by_hand(weights)), {}
    yield filled(shard(lazily(Net))), {"weights": weights}
    yield filled(lazily(Net), deepspeed=ZERO3), {"weights": weights}


def different_checkpoints(folder):
    rank, same = dist.get_rank(), state_of(trained())
    other = same | {"head.bias": same["head.bias"] + rank}

    identity.SAMPLE = 1  # in this rank's process: the first, the middle and the last value
    name = "blocks.0.0.weight"
    slightly_other = same | {name: same[name].clone()}
    slightly_other[name].view(-1)[1] += rank

    def saved(state, place):
        (folder / place).mkdir(parents=True)
        save_file(state, folder / place / "model.safetensors")
        return folder / place / "model.safetensors"

    refused = [
        (saved(other, f"other{rank}"), "head.bias comes from another checkpoint on rank 1"),
        (other, "head.bias comes from another checkpoint on rank 1"),
        (saved(slightly_other, f"slightly{rank}"), rf"differ between the ranks \({name}\)"),
        (slightly_other, rf"differ between the ranks \({name}\)"),
        (None if rank else same, "comes from a checkpoint on rank 0 only"),
        (saved(same, f"snapshots/{str(rank) * 40}"), "commit 1{40} on rank 1, but from 0{40}"),
    ]
    for weights, words in refused:
        for model, options in ways_to_load(weights):
            was_lazy = is_lazy(model)
            with pytest.raises(RankMismatchError, match=words):
                materialize(model, **options)
            assert is_lazy(model) == was_lazy
    # One rank has the Hub's cache, and the other a copy of it.
    copy = saved(same, f"copy/snapshots/{'a' * 40}" if rank else "copy0")
    for model, options in ways_to_load(copy):
        assert materialize(model, **options).notes == ()
        assert_partitions_same(model, trained())


def pretrained_and_parts(folder):
    rank = dist.get_rank()
    model = lazily(lambda: transformers.LlamaForCausalLM.from_pretrained(folder / f"llama{rank}"))
    with pytest.raises(RankMismatchError, match="comes from another checkpoint"):
        materialize(shard(model))

    save_file({"table": torch.full((4, 3), float(rank))}, path := folder / f"{rank}.safetensors")
    mesh = init_device_mesh("cpu", (2,))

    def holding(rows):
        @module
        def build(self):
            part = load_file(path)["table"][rows]
            self.table = torch.nn.Parameter(DTensor.from_local(part, mesh, [Shard(0)]))

        return lazily(build)

    with pytest.raises(RankMismatchError, match="table comes from another checkpoint"):
        materialize(holding(slice(2 * rank, 2 * rank + 2)))
    # A rank that takes its whole part from a file of its own means it to differ.
    assert (filled(holding(slice(None))).table.to_local() == rank).all()


def after_the_cut(folder):
    state = state_of(trained(llama))
    for name in ("dora", "resize"):
        step = NEEDING_WEIGHTS[name][0]
        with pytest.raises(WeightsError, match="too late"):
            materialize(
                shard(lazily(lambda s=step: s(llama()))), weights=state, on_mismatch="overlap"
            )
    model = shard(lazily(llama, dtype=torch.bfloat16))
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    with pytest.raises(WeightsError, match=r"too late.* done to model.norm.weight \(mul_"):
        load(model, state)

    materialize(shard(lazily(llama)).apply(redraw), weights=state)

    # Only the second rank's rows differ, and not in the sample.
    state = state_of(trained(tied))
    state["second.weight"][33, 3] += 1
    with pytest.raises(RuntimeError, match="one tied weight"):
        materialize(shard(lazily(tied)), weights=state)

    plan = {"embed": RowwiseParallel(), "decoder": ColwiseParallel()}
    model = parallelize_module(lazily(Net), init_device_mesh("cpu", (2,)), plan)
    load(model, state_of(trained(), without="embed"), strict=True)
    assert_same(filled(model), trained())


def on_ranks(folder):
    quick_deepspeed()
    different_checkpoints(folder)
    pretrained_and_parts(folder)
    after_the_cut(folder)


def test_ranks_compare_their_checkpoints_and_load_into_shards(tmp_path):
    for rank in range(2):
        trained(llama, seed=rank).save_pretrained(tmp_path / f"llama{rank}")
    run_ranks(2, on_ranks, tmp_path)
