"""What a rank's code made different keeps its plain values."""

import random
import re
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, empty

import paraminit
from paraminit.ranks.dtensor import local
from tests.engines import jobs
from tests.engines.batched import on_ranks


def draw(how, own):
    """4 × 4 values. Unless `how` is "stream", the code makes them depend on `own`."""
    if how == "stream":
        return torch.randn(4, 4)
    if how == "keeps one of all":
        return [torch.randn(4, 4) for _ in range(4)][own]
    if how == "private":
        return torch.randn(4, 4, generator=torch.Generator().manual_seed(own))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(100 + own)
        return torch.rand(4, 4)


def holder(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight)
    return module


def materialize(model, **options):
    """The tensors that warnings name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paraminit.materialize(model, **options)
    return {name for each in caught for name in re.findall(r"\w+\.weight", str(each.message))}


def on_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def dense_and_expert(how):
    expert = holder(draw(how, dist.get_rank()))
    return nn.ModuleDict({"dense": holder(torch.randn(4, 4)), "expert": expert})


@on_ranks(4)
def test_own_experts_beside_sharded_weights_stay_distinct():
    mesh, rank = jobs.mesh_of(all=4), dist.get_rank()
    for how in ("stream", "keeps one of all", "private", "reseeded"):
        for seed in (0, rank):

            def build(how=how):
                return dense_and_expert(how)

            model = jobs.lazy(build, seed)
            fully_shard(model.dense, mesh=mesh)
            same = how == "stream" and not any(on_all(seed))
            assert materialize(model) == (set() if same else {"expert.weight"})
            jobs.assert_same_values(model.dense, jobs.plain(build).dense)
            jobs.assert_same_values(model.expert, jobs.plain(build, seed).expert)


@on_ranks(4)
def test_a_group_does_not_override_a_generator_or_a_seed_of_the_ranks_own():
    for how in ("private", "reseeded"):
        for seed in (0, dist.get_rank()):  # the second is also the private generator's
            model = jobs.lazy(lambda how=how: dense_and_expert(how), seed)
            with pytest.warns(UserWarning, match=r"drew them differently.*: expert\.weight\."):
                paraminit.materialize(model, group=dist.group.WORLD)
            assert torch.equal(model.expert.weight, draw(how, dist.get_rank()))
            assert torch.equal(model.dense.weight, jobs.plain(lambda: torch.randn(4, 4)))


@on_ranks(4)
def test_ddp_from_a_recipe_sends_out_what_the_ranks_drew_differently():
    model = jobs.lazy(lambda: holder(draw("private", dist.get_rank())))
    with pytest.warns(UserWarning, match="drew them differently"):
        model = paraminit.prepare(model, {"sharding": {"engine": "ddp"}})
    assert torch.equal(model.module.weight, draw("private", 0))


@on_ranks(4)
def test_parts_of_one_dtensor_keep_their_values_however_they_were_made():
    mesh = jobs.mesh_of(dp=2, ep=2)
    own = mesh.get_local_rank("ep")
    for make in (
        lambda: DTensor.from_local(torch.randn(2, 4), mesh["ep"], [Shard(0)]),
        lambda: DTensor.from_local(torch.randn(4, 4).chunk(2)[0], mesh["ep"], [Shard(0)]),
        lambda: DTensor.from_local(torch.full((2, 4), own * 1.0), mesh["ep"], [Shard(0)]) * 2,
        lambda: DTensor.from_local(torch.randn(4, 4)[own::2].clone(), mesh["ep"], [Shard(0)]),
        lambda: distribute_tensor(torch.randn(4, 4), mesh["ep"], [Shard(0)]),
        lambda: empty(4, 4, device_mesh=mesh["ep"], placements=[Shard(0)]).normal_(),
    ):
        for seed in (0, dist.get_rank()):
            for is_sharded in (False, True):
                models = [
                    run(lambda make=make: holder(make()), seed) for run in (jobs.lazy, jobs.plain)
                ]
                for model in models if is_sharded else ():
                    fully_shard(model, mesh=mesh["dp"])
                materialize(models[0])
                assert torch.equal(*(local(model.weight) for model in models))


@on_ranks(4)
def test_a_copy_of_a_shared_tensor_follows_it_and_is_named():
    def build():
        model = nn.ModuleDict({"dense": holder(torch.randn(4, 4))})
        model["average"] = holder(model.dense.weight.detach().clone())
        return model

    model = jobs.lazy(build, seed=dist.get_rank())
    fully_shard(model.dense, mesh=jobs.mesh_of(all=4))
    with pytest.warns(UserWarning, match=r"same draws as a shared tensor.*: average\.weight\."):
        paraminit.materialize(model)
    jobs.assert_same_values(model, jobs.plain(build))


class Case(NamedTuple):
    how: str
    layout: str


def lay_out(module, layout, mesh, everyone):
    weight = module.weight.detach()
    if layout in ("fsdp over all", "fsdp over dp"):
        fully_shard(module, mesh=everyone if layout == "fsdp over all" else mesh["dp"])
    elif layout == "scattered over ep":
        module.weight = nn.Parameter(distribute_tensor(weight, mesh["ep"], [Shard(1)]))
    elif layout == "parts over ep":
        module.weight = nn.Parameter(DTensor.from_local(weight, mesh, [Replicate(), Shard(0)]))


def check_random_mix(number, mesh, everyone):
    """The oracle is a plain build, under the seed of the first rank that shares the tensor."""
    choose, rank = random.Random(number), dist.get_rank()
    first_of_dp, first_of_ep = rank % 2, rank - rank % 2
    leaders = {
        "whole": rank,
        "fsdp over all": 0,
        "fsdp over dp": first_of_dp,
        "scattered over ep": first_of_ep,
        "parts over ep": first_of_dp,
    }
    seeds = choose.choice([[7] * 4, [7, 8, 9, 10], [7, 8, 7, 8], [7, 7, 8, 8]])
    cases = [Case("stream", "fsdp over all")]
    for _ in range(2):
        how = choose.choice(["stream", "keeps one of all", "private", "reseeded"])
        # Ranks that share a tensor and have other seeds cannot mean to keep another one of all.
        is_ambiguous = how == "keeps one of all" and len(set(seeds)) > 1
        layouts = ["whole", "fsdp over dp", "parts over ep"] if is_ambiguous else list(leaders)
        cases.append(Case(how, choose.choice(layouts)))
    choose.shuffle(cases)

    def build():
        return nn.ModuleList(holder(draw(case.how, rank % 2)) for case in cases)

    model, wholes = jobs.lazy(build, seeds[rank]), []
    expected = [jobs.plain(build, seeds[leaders[case.layout]])[n] for n, case in enumerate(cases)]
    for case, ours, theirs in zip(cases, model, expected, strict=True):
        wholes.append(theirs.weight.tolist())
        lay_out(ours, case.layout, mesh, everyone)
        lay_out(theirs, case.layout, mesh, everyone)
    named, by_rank = materialize(model), on_all(wholes)
    for n, case in enumerate(cases):
        assert torch.equal(local(model[n].weight), local(expected[n].weight)), (number, case, seeds)
        holders = by_rank[::2] if case.layout == "scattered over ep" else by_rank
        differs = any(each[n] != by_rank[0][n] for each in holders)
        assert (f"{n}.weight" in named) == differs, (number, case, seeds)


@on_ranks(4)
def test_random_mixes_of_shared_and_own_tensors_equal_their_plain_builds():
    mesh, everyone = jobs.mesh_of(dp=2, ep=2), jobs.mesh_of(all=4)
    for number in range(25):
        check_random_mix(number, mesh, everyone)
