"""Ranks agree, or are told why not."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paraminit
from paraminit import RankMismatchError, rng, tape
from tests.engines import jobs
from tests.engines.batched import on_ranks
from tests.ranks import run_ranks


def materialize_on_all(model, **options):
    return paraminit.materialize(model, group=dist.group.WORLD, **options)


@contextlib.contextmanager
def collectives():
    """The number of elements of each all-reduce. Any other collective fails."""
    sizes, all_reduce = [], dist.all_reduce
    forbidden = mock.Mock(side_effect=AssertionError("a larger collective"))
    others = dict.fromkeys(("broadcast", "broadcast_object_list", "all_gather_object"), forbidden)

    def counted(tensor, *args):
        sizes.append(tensor.numel())
        all_reduce(tensor, *args)

    with mock.patch.multiple(dist, all_reduce=counted, **others):
        yield sizes


@on_ranks(2)
def test_ranks_that_agree_exchange_three_numbers_before_filling_and_three_after():
    model = paraminit.shard(jobs.lazy())
    with collectives() as sizes:
        report = paraminit.materialize(model)
    assert sizes == [3, 3]
    assert report.notes == ()


@on_ranks(2)
def test_one_rank_alone_may_build_a_model():
    if dist.get_rank() == 0:
        with collectives() as sizes:
            torch.manual_seed(0)
            with paraminit.InitContext():
                model = jobs.mlp()
            assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain(jobs.mlp))
        assert sizes == []


@on_ranks(2)
def test_with_other_seeds_all_follow_the_first_rank_and_keep_their_generators():
    def build():
        model = jobs.mlp()
        nn.init.orthogonal_(model[0].weight)
        return model

    for sharded in (False, True):
        model = jobs.lazy(build, seed=5 + dist.get_rank())
        state = torch.get_rng_state()
        report = (
            paraminit.materialize(paraminit.shard(model)) if sharded else materialize_on_all(model)
        )
        assert torch.equal(torch.get_rng_state(), state)
        assert "seed of rank 1 differs, so all use rank 0's" in report.summary()
        jobs.assert_same_values(model, jobs.plain(build, seed=5))


@on_ranks(2)
def test_a_real_adapter_drawn_under_other_seeds_takes_the_first_ranks_values():
    model = jobs.lazy(jobs.mlp, seed=dist.get_rank()).append(nn.Linear(3, 2))
    materialize_on_all(model)
    jobs.assert_same_values(model, jobs.plain(lambda: jobs.mlp().append(nn.Linear(3, 2))))


@on_ranks(2)
def test_real_shards_under_other_seeds_are_warned_of():
    model = jobs.lazy(jobs.mlp, seed=dist.get_rank()).append(nn.Linear(3, 2))
    with pytest.warns(UserWarning, match=r"had values before sharding \(3.weight, 3.bias\)"):
        paraminit.materialize(paraminit.shard(model))


class Pair(nn.Module):
    def __init__(self, width=4, tied=True, std=1.0, extra=False, scale=1.0, frozen=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7, bias=extra)
        nn.init.normal_(self.embed.weight, std=std).requires_grad_(not frozen)
        if tied:
            self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor([scale]))


@on_ranks(2)
def test_every_rank_raises_when_the_models_differ():
    for change, message in [
        ({"width": 5}, r"embed.weight is .*\(7, 5\) on rank 1, but .*\(7, 4\) on rank 0"),
        (
            {"tied": False},
            "embed.weight is tied to nothing on rank 1, but to head.weight on rank 0",
        ),
        ({"std": 2.0}, "embed.weight is initialised by other steps"),
        ({"extra": True}, "head.bias exists on rank 1 but not on rank 0"),
        ({"scale": 2.0}, "scale (has other values|is initialised by other)"),
        ({"frozen": True}, "on rank 1, but trainable"),
    ]:
        model = jobs.lazy(lambda: Pair(**change) if dist.get_rank() else Pair())  # noqa: B023
        with pytest.raises(RankMismatchError, match=message):
            materialize_on_all(model)
        assert paraminit.is_lazy(model.embed.weight)


@on_ranks(2)
def test_ranks_that_disagree_on_a_tie_raise_instead_of_hanging_under_fsdp2():
    model = paraminit.shard(jobs.lazy(lambda: Pair(tied=dist.get_rank() == 0)))
    with pytest.raises(RankMismatchError, match=r"embed\.weight is tied to nothing on rank 1"):
        paraminit.materialize(model)


@on_ranks(2)
def test_a_random_value_that_was_read_under_other_seeds_is_an_error():
    def build():
        model = jobs.mlp()
        model.rate = torch.rand(()).item()
        return model

    with pytest.raises(RankMismatchError, match=r"0\.weight .* rank 1, and .*test_agreement.py:"):
        materialize_on_all(jobs.lazy(build, seed=dist.get_rank()))
    model = jobs.lazy(build)
    materialize_on_all(model)
    jobs.assert_same_values(model, jobs.plain(build))


@on_ranks(2)
def test_other_cpu_kernels_are_an_error():
    status = dataclasses.replace(rng.kernel_status(), fingerprint=f"kind-{dist.get_rank()}")
    with mock.patch.object(rng, "kernel_status", lambda: status):
        with pytest.raises(RankMismatchError, match=r"0\.weight .* kind-1 on rank 1 but kind-0"):
            materialize_on_all(jobs.lazy(jobs.mlp))


@on_ranks(2)
def test_when_one_rank_fails_all_raise_and_their_own_seeds_are_back():
    rank = dist.get_rank()
    model = jobs.lazy(jobs.mlp, seed=rank).append(nn.Linear(3, 2))
    with jobs.failing_on(1), pytest.raises(RuntimeError, match="out of memory") as caught:
        materialize_on_all(model)
    assert ("because rank 1 failed" in str(caught.value)) == (rank == 0)
    assert tape.is_pending(model[0].weight)
    paraminit.materialize(model)
    jobs.assert_same_values(model, jobs.plain(lambda: jobs.mlp().append(nn.Linear(3, 2)), rank))


@on_ranks(2)
def test_ddp_and_fsdp1_refuse_a_lazy_model():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for model in (jobs.lazy(jobs.mlp), nn.Sequential(jobs.lazy(jobs.mlp))):
        for init_sync in (False, True):
            with pytest.raises(paraminit.NotMaterializedError, match="materialize"):
                DistributedDataParallel(model, init_sync=init_sync)
        with pytest.raises(paraminit.NotMaterializedError, match="shard_fsdp1"):
            FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        materialize_on_all(model)
        assert [*map(torch.equal, model.parameters(), jobs.plain(jobs.mlp).parameters())] == [1] * 6


@on_ranks(4)
def test_hsdp_replicas_follow_the_first_rank():
    model = jobs.lazy(jobs.mlp, seed=dist.get_rank())
    paraminit.materialize(paraminit.shard(model, mesh=jobs.mesh_of(replicate=2, shard=2)))
    jobs.assert_same_values(model, jobs.plain(jobs.mlp))


@on_ranks(4)
def test_real_hsdp_replicas_that_differ_are_an_error_on_every_rank():
    model = jobs.lazy(jobs.mlp).append(nn.Linear(3, 2))
    model[3].bias.data += dist.get_rank() == 3
    paraminit.shard(model, mesh=jobs.mesh_of(replicate=2, shard=2))
    with pytest.raises(RuntimeError, match=r"replicas hold different values of 3\.bias,"):
        paraminit.materialize(model)


@on_ranks(4)
def test_parameters_on_part_of_the_mesh_follow_the_first_rank_of_that_part():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = jobs.mesh_of(dp=2, tp=2)
    model = jobs.lazy(jobs.mlp, seed=dist.get_rank())
    parallelize_module(model[2], mesh["tp"], ColwiseParallel())
    with pytest.warns(UserWarning, match=r"keeps its own: 0\.bias, 0\.weight\."):
        paraminit.materialize(paraminit.shard(model, mesh=mesh["dp"]))
    jobs.assert_same_values(model[0], jobs.plain(jobs.mlp, seed=mesh.get_local_rank("tp"))[0])
    jobs.assert_same_values(model[2], jobs.plain(jobs.mlp)[2])

    model = jobs.lazy(jobs.mlp, seed=dist.get_rank())
    parallelize_module(model[2], mesh["tp"], ColwiseParallel())
    materialize_on_all(paraminit.shard(model, mesh=mesh["dp"]))
    jobs.assert_same_values(model, jobs.plain(jobs.mlp))


@on_ranks(4)
def test_experts_of_a_ranks_own_agree_within_their_smaller_mesh():
    from torch.distributed.fsdp import fully_shard

    mesh, rank = jobs.mesh_of(dp=2, ep=2), dist.get_rank()

    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3 + rank % 2))

    model = jobs.lazy(build, seed=rank)
    fully_shard(model[1], mesh=mesh["dp"])
    fully_shard(model, mesh=jobs.mesh_of(all=4))
    with pytest.warns(UserWarning, match=r"keeps its own: 1\.bias, 1\.weight"):
        paraminit.materialize(model)
    jobs.assert_same_values(model[0], jobs.plain(build)[0])
    jobs.assert_same_values(model[1], jobs.plain(build, seed=rank % 2)[1])


@on_ranks(4)
def test_sharded_stages_keep_their_own_models_and_seeds():
    mesh = jobs.mesh_of(pp=2, dp=2)
    stage = mesh.get_local_rank("pp")
    part = paraminit.shard(jobs.lazy(jobs.mlp, seed=stage)[2 * stage], mesh=mesh["dp"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert paraminit.materialize(part).notes == ()
    jobs.assert_same_values(part, jobs.plain(jobs.mlp, seed=stage)[2 * stage])


def play_one_of_1024_ranks():
    dist.init_process_group("fake", rank=700, world_size=1024)
    model = paraminit.shard(jobs.lazy(lambda: nn.Linear(3, 2048)), mesh=jobs.mesh_of(dp=1024))
    with jobs.failing_on(700), pytest.raises(RuntimeError, match="out of memory"):
        paraminit.materialize(model)
    paraminit.materialize(model)
    return model.weight.to_local().detach()


def test_the_fake_backend_plays_any_rank():
    (rows,) = run_ranks(1, play_one_of_1024_ranks, backend=None)
    assert torch.equal(rows, jobs.plain(lambda: nn.Linear(3, 2048)).weight[1400:1402])


def test_a_group_must_be_a_group():
    with pytest.raises(TypeError, match="not a process group"):
        paraminit.materialize(jobs.lazy(jobs.mlp), group=[0, 1])


def seeded_inside_the_block():
    torch.manual_seed(9)
    with paraminit.InitContext(lazy=True):
        model = jobs.plain(jobs.mlp, seed=dist.get_rank())
    paraminit.materialize(paraminit.shard(model))
    return paraminit.fingerprint(model)


def test_one_seed_for_the_whole_block_may_be_set_inside_it():
    expected = paraminit.fingerprint(jobs.plain(jobs.mlp))
    assert run_ranks(2, seeded_inside_the_block) == [expected] * 2
