"""Any DTensor layout gets its part of the plain model, and pays for that part."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

import paraminit
from paraminit import rng, tape
from paraminit.ranks.dtensor import local, owned_boxes
from tests.engines import jobs
from tests.engines.batched import on_ranks
from tests.ranks import run_ranks


def assert_is_plain(model, build):
    paraminit.materialize(model)
    expected = jobs.plain(build)
    jobs.assert_same_values(model, expected)
    assert paraminit.fingerprint(model) == paraminit.fingerprint(expected)


def distribute(module, key, mesh, placements, **options):
    setattr(
        module,
        key,
        nn.Parameter(distribute_tensor(getattr(module, key), mesh, placements, **options)),
    )


def experts():
    module = nn.Module()
    module.weight = nn.Parameter(torch.randn(3, 5, 19))
    return module


@on_ranks(4)
def test_experts_split_on_any_dimensions():
    mesh = jobs.mesh_of(a=2, b=2)
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for placements in [(first, second) for first in choices for second in choices]:
        model = jobs.lazy(experts, seed=dist.get_rank())
        distribute(model, "weight", mesh, placements)
        assert_is_plain(model, experts)


@on_ranks(4)
def test_uneven_and_empty_shards_of_fsdp2_over_tensor_parallel():
    mesh = jobs.mesh_of(dp=2, tp=2)
    for rows in (1, 2, 3, 5, 7, 9):

        def build(rows=rows):
            return nn.Sequential(nn.Linear(6, rows), nn.Linear(rows, 3))

        models = jobs.lazy(build, seed=dist.get_rank()), jobs.plain(build)
        for model in models:
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            paraminit.materialize(paraminit.shard(model, mesh=mesh["dp"]))
            assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain(build))
        # torch's full_tensor() is wrong where tensor parallelism left a rank nothing.
        ours, stock = ([p.to_local() for p in model.parameters()] for model in models)
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@on_ranks(4)
def test_ranks_that_own_no_rows_and_parameters_without_any():
    def build():
        model = nn.Linear(3, 1)
        model.scalar, model.nothing = nn.Parameter(torch.randn(())), nn.Parameter(torch.ones(0, 3))
        return model

    model = jobs.lazy(build, seed=dist.get_rank())
    assert_is_plain(paraminit.shard(model), build)
    assert len(model.weight.to_local()) == (dist.get_rank() == 0)


@on_ranks(2)
def test_sequence_parallel_norms_and_a_column_split_embedding():
    def build():
        model = nn.Sequential(nn.Embedding(9, 6), nn.LayerNorm(6), nn.RMSNorm(6))
        nn.init.normal_(model[1].weight)
        return model

    plan = {"0": ColwiseParallel(), "1": SequenceParallel(), "2": SequenceParallel()}
    assert_is_plain(parallelize_module(jobs.lazy(build), jobs.mesh_of(tp=2), plan), build)


@on_ranks(2)
def test_placement_function_offload_and_mixed_precision():
    options = {
        "shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1),
        "offload_policy": CPUOffloadPolicy(pin_memory=False),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    }
    model = paraminit.shard(jobs.lazy(), **options)
    assert_is_plain(model, jobs.llama)
    with torch.no_grad():
        model(jobs.batches()[0])  # which leaves the root gathered, in bfloat16
    assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain())
    assert torch.equal(jobs.train(model), jobs.train(paraminit.shard(jobs.plain(), **options)))


@on_ranks(2)
def test_tensor_parallel_keeps_a_tie_where_the_layouts_are_the_same():
    model = jobs.tensor_parallel(jobs.lazy(), jobs.mesh_of(tp=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_is_plain(model, jobs.llama)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@on_ranks(2)
def test_copies_and_halves_of_one_buffer_are_not_taken_for_ties():
    def build():
        model, fused = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)]), torch.randn(8, 4)
        model[0].weight, model[1].weight = map(nn.Parameter, fused.chunk(2))
        model[2].bias = nn.Parameter(model[1].bias.detach().clone())
        return model

    model = parallelize_module(jobs.lazy(build), jobs.mesh_of(tp=2), {"*": ColwiseParallel()})
    assert_is_plain(model, build)
    assert len([*model.parameters()]) == 6


@on_ranks(2)
def test_a_tie_that_cannot_be_kept_is_a_warning():
    mesh = jobs.mesh_of(dp=1, tp=2)
    split_head = parallelize_module(jobs.lazy(), mesh["tp"], {"lm_head": ColwiseParallel()})
    apart = jobs.tensor_parallel(jobs.lazy(), mesh["tp"])
    for unit in (apart.lm_head, apart):
        fully_shard(unit, mesh=mesh["dp"])
    for model, advice in ((split_head, "Give both the same layout"), (apart, "one fully_shard")):
        with pytest.warns(UserWarning, match=f"embed_tokens.weight and lm_head.weight .*{advice}"):
            assert "trained apart" in paraminit.materialize(model).summary()
        jobs.assert_same_values(model, jobs.plain())


@on_ranks(4)
def test_a_tie_survives_tensor_parallel_and_then_stock_fully_shard():
    mesh = jobs.mesh_of(dp=2, tp=2)  # one rank's rows of the embedding are padded
    model = fully_shard(jobs.tensor_parallel(jobs.lazy(), mesh["tp"]), mesh=mesh["dp"])
    with jobs.failing_on(1), pytest.raises(RuntimeError, match="out of memory"):
        paraminit.materialize(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_is_plain(model, jobs.llama)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.load_state_dict(model.state_dict())
    losses = jobs.train_on_all_ranks(model, mesh.get_local_rank("dp"), 2)
    torch.testing.assert_close(losses, jobs.train(jobs.plain()))


@on_ranks(4)
def test_a_partial_buffer_counts_as_its_sum_in_a_fingerprint():
    def build():
        model = nn.Linear(4, 4)
        model.register_buffer("counts", torch.arange(6.0), persistent=False)
        return model

    model, mesh = jobs.lazy(build), jobs.mesh_of(a=2, b=2)
    model.counts = distribute_tensor(model.counts, mesh, [Partial(), Shard(0)])
    assert_is_plain(model, build)
    assert model.counts.to_local().sum() < 7  # still one term of the sum
    model.counts.to_local().add_(dist.get_rank() == 3)
    assert paraminit.fingerprint(model) != paraminit.fingerprint(jobs.plain(build))


@on_ranks(2)
def test_random_values_drawn_into_a_local_shard_are_a_warning():
    model = paraminit.shard(jobs.lazy(jobs.mlp))
    nn.init.normal_(local(model[0].weight))
    nn.init.zeros_(model[0].bias)
    with pytest.warns(UserWarning, match=r"random values after sharding \(0.weight\)"):
        paraminit.materialize(model)


def play(ranks, world_size, function):
    run_ranks(len(ranks), _play, ranks, world_size, function, backend=None)


def _play(ranks, world_size, function):
    dist.init_process_group("fake", rank=ranks[int(os.environ["RANK"])], world_size=world_size)
    function()


def on_a_3d_mesh():
    mesh = jobs.mesh_of(replicate=2, shard=3, tp=2)
    model = jobs.tensor_parallel(jobs.lazy(), mesh["tp"])
    whole = {name: tape.History(p).digest() for name, p in jobs.lazy().named_parameters()}
    paraminit.shard(model, mesh=mesh["replicate", "shard"])
    assert {n: tape.History(local(p)).digest() for n, p in model.named_parameters()} == whole
    paraminit.materialize(model)
    expected = jobs.plain()
    for name, parameter in model.named_parameters():
        ((box, here),) = owned_boxes(parameter)
        assert torch.equal(parameter.to_local()[here], expected.get_parameter(name)[box]), name
    # The second half of 67 rows, and the last third of that.
    assert torch.equal(model.lm_head.weight.to_local(), expected.lm_head.weight[56:])


def strided_boxes():
    mesh = jobs.mesh_of(a=3, b=2)
    whole = torch.arange(11 * 14).view(11, 14)
    for placements in [
        (_StridedShard(0, split_factor=2), Shard(0)),
        (_StridedShard(1, split_factor=4), Replicate()),
        (Shard(0), _StridedShard(1, split_factor=3)),
        (Shard(1), Shard(1)),
    ]:
        tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        rebuilt = torch.full_like(tensor.to_local(), -1)
        for box, here in owned_boxes(tensor):
            rebuilt[here] = whole[box]
        assert torch.equal(rebuilt, tensor.to_local()), placements


def boxes_of_fsdp2_over_tensor_parallel():
    mesh = jobs.mesh_of(dp=3, tp=3)
    model = nn.Sequential(*[nn.Linear(1, rows, bias=False) for rows in range(1, 40)])
    for layer in model:
        layer.weight.data[:, 0] = torch.arange(layer.out_features)
    parallelize_module(model, mesh["tp"], {"*": ColwiseParallel()}, src_data_rank=None)
    for parameter in fully_shard(model, mesh=mesh["dp"]).parameters():
        rows = [row for (box, _), _ in owned_boxes(parameter) for row in range(box.start, box.stop)]
        assert rows == parameter.to_local().flatten().tolist()


def test_owned_boxes_are_what_torch_gives_a_rank():
    play([3, 5], 6, strided_boxes)
    play([5, 7, 8], 9, boxes_of_fsdp2_over_tensor_parallel)


def test_a_3d_mesh():
    play([11], 12, on_a_3d_mesh)


def column_slice():
    rng.kernel_status()
    mesh = jobs.mesh_of(tp=256)
    with jobs.peak_memory() as peak:
        model = jobs.lazy(lambda: nn.Linear(1 << 18, 1024, bias=False))  # 1 GiB
        report = paraminit.materialize(parallelize_module(model, mesh, RowwiseParallel()))
    assert report.bytes == 4 << 20 and not report.slow
    assert peak() < 64 << 20


def test_a_column_slice_costs_the_memory_of_the_slice():
    play([100], 256, column_slice)


def without_a_process_group():
    model = paraminit.shard(jobs.lazy(jobs.mlp))
    assert dist.get_world_size() == 2
    assert_is_plain(model, jobs.mlp)
    return len(model[0].weight.to_local())


def test_sharding_joins_the_launchers_job_if_no_process_group_exists():
    assert run_ranks(2, without_a_process_group, backend=None) == [4, 3]
