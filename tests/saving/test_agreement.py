"""Ranks that do not hold one model all raise, and write nothing. Declared replicas may differ."""

import errno
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor, Replicate, Shard

import paraminit
from paraminit import RankMismatchError
from paraminit.fill import copies
from paraminit.saving import streaming
from paraminit.saving.shares import Share
from tests.engines import jobs
from tests.oracle import llama
from tests.ranks import run_cases, run_ranks
from tests.saving.bad_luck import contents, failing, is_tidy
from tests.zero import start_engine, zero_config


def linear():
    return nn.Linear(300, 200, bias=False).requires_grad_(False)


def with_one_other_element():
    (model := linear()).weight.zero_()[150, 201] = dist.get_rank()
    return model


def renumbered_stage():
    layers = jobs.lazy(lambda: nn.ModuleList(nn.Linear(8, 8) for _ in range(4)))
    return layers[2 * dist.get_rank() :][:2]


def filled(model):
    paraminit.materialize(model)
    return model


def loaded_from_own_copy(root, after_sharding=False):
    path = root / f"copy-{dist.get_rank()}.safetensors"
    save_file(with_one_other_element().state_dict(), path)
    if after_sharding:
        paraminit.load(model := paraminit.shard(jobs.lazy(linear)), path)
        return model
    with paraminit.InitContext(lazy=True):
        (model := linear()).load_state_dict(load_file(path))
    return model


def equal_copies_are_each_read_once(root):
    rank, path = dist.get_rank(), root / f"node-{dist.get_rank() // 2}.safetensors"
    if rank % 2 == 0:
        save_file(jobs.plain(linear).state_dict(), path)
    dist.barrier()
    with paraminit.InitContext(lazy=True):
        (model := linear()).load_state_dict(load_file(path))
    with mock.patch.object(copies, "checksum", side_effect=copies.checksum) as summed:
        paraminit.save(paraminit.shard(model), root / "out")
        with paraminit.InitContext(lazy=True):
            paraminit.load(model := linear(), root / "out")
        paraminit.save(paraminit.shard(model), root / "again")  # one file needs no comparing
    return sum(call.args[0].values.numel() for call in summed.call_args_list)


def test_copies_of_a_checkpoint_on_each_node_are_compared_by_that_nodes_ranks(tmp_path):
    weight = jobs.plain(linear).weight
    counts = run_ranks(3, equal_copies_are_each_read_once, tmp_path)
    assert counts == [weight.numel() // 2, weight.numel() // 2, weight.numel()]
    assert torch.equal(load_file(tmp_path / "again" / "model.safetensors")["weight"], weight)


def sharded_on_rank_0_only():
    weight = torch.zeros(4, 4)
    if dist.get_rank() == 0:
        weight = DTensor.from_local(weight[:2], jobs.mesh_of(all=2), [Shard(0)])
    else:
        jobs.mesh_of(all=2)
    return nn.ParameterDict({"weight": nn.Parameter(weight)})


def refusals(root):
    def refused(build, message, folder=lambda rank: "out", **options):
        def case():
            rank, model = dist.get_rank(), build()
            own = {name: by_rank[rank] for name, by_rank in options.items()}
            with pytest.raises(RankMismatchError, match=message):
                paraminit.save(model, root / "saves" / folder(rank), **own)
            dist.barrier()
            assert not (root / "saves").exists()

        return case

    def by_rank(make):
        return lambda: make(jobs.mlp, seed=dist.get_rank())

    lazy, real = "ranks would give them different values", "different values under one name"
    files = "weight .* checkpoints that differ"
    return {
        "own values": refused(by_rank(jobs.plain), rf"{real}: 0\.weight.*broadcast"),
        "one element": refused(with_one_other_element, f"{real}: weight"),
        "own seeds": refused(by_rank(jobs.lazy), lazy),
        "own seeds, sharded": refused(lambda: paraminit.shard(by_rank(jobs.lazy)()), lazy),
        "lazy stages": refused(renumbered_stage, "names that their modules have"),
        "stages": refused(lambda: filled(renumbered_stage()), real),
        "own checkpoints": refused(lambda: loaded_from_own_copy(root), files),
        "own checkpoints, sharded": refused(
            lambda: paraminit.shard(loaded_from_own_copy(root)), files
        ),
        "own checkpoints, into shards": refused(lambda: loaded_from_own_copy(root, True), files),
        "shapes": refused(lambda: nn.Linear(2, 2 + dist.get_rank()), "weight is .* on rank 1"),
        "configs": refused(lambda: llama(num_hidden_layers=1 + dist.get_rank()), "configs"),
        "layouts": refused(sharded_on_rank_0_only, "shards of weight do not add up"),
        "dtype": refused(jobs.lazy, "dtype is None on rank 0", dtype=[None, torch.float16]),
        "size": refused(jobs.lazy, "max_shard_size is 1000 ", max_shard_size=["1KB", "2KB"]),
        "folder": refused(jobs.lazy, "another folder", folder=str),
    }


def replicas(root):
    def first_is_saved(name, wrap):
        def case():
            model = wrap(jobs.plain(jobs.mlp))
            for tensor in (*model.parameters(), *model.buffers()):
                local = tensor.data.to_local() if isinstance(tensor, DTensor) else tensor.data
                local.add_(dist.get_rank())
            paraminit.save(model, root / name)
            saved = load_file(root / name / "model.safetensors")
            expected = dict(jobs.plain(jobs.mlp).state_dict())
            torch.testing.assert_close(saved, expected, rtol=0, atol=0)

        return case

    def on_a_mesh(model):
        mesh = jobs.mesh_of(all=2)
        for module in model.modules():
            for name, value in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(DTensor.from_local(value, mesh, [Replicate()])))
        return model

    def composable(model):
        from torch.distributed._composable import replicate

        replicate(model).eval()(torch.zeros(2, 5))
        return model

    def fsdp1(model):
        options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, **options)

    wrappers = {
        "ddp": nn.parallel.DistributedDataParallel,
        "replicate": composable,
        "mesh": on_a_mesh,
        "hsdp": lambda model: paraminit.shard(model, mesh=jobs.mesh_of(outer=2, inner=1)),
        "fsdp1": fsdp1,
        "zero2": lambda model: start_engine(model, zero_config(2)),
    }
    return {name: first_is_saved(name, wrap) for name, wrap in wrappers.items()}


def failures(root):
    def fails_on(rank, owner, name):
        def case():
            model, folder = filled(paraminit.shard(jobs.lazy())), root / f"{name}-{rank}"
            paraminit.save(jobs.plain(seed=1), folder)
            before = contents(folder)
            dist.barrier()
            broken = failing(errno.ENOSPC) if dist.get_rank() == rank else getattr(owner, name)
            with mock.patch.object(owner, name, broken), pytest.raises(Exception, match="No space"):
                paraminit.save(model, folder, max_shard_size="20KB")
            dist.barrier()
            assert contents(folder) == before

        return case

    steps = [(os, "open"), (os, "pwrite"), (os, "fsync"), (Share, "read")]
    return {f"{step[1]} on {rank}": fails_on(rank, *step) for step in steps for rank in (0, 1)}


def all_cases(root):
    return refusals(root) | replicas(root) | failures(root)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_cases(2, all_cases, tmp_path_factory.mktemp("agreement"))


@pytest.mark.parametrize("case", refusals(None))
def test_ranks_that_disagree_all_raise_and_write_nothing(case, outcomes):
    assert outcomes[case] is None, outcomes[case]


@pytest.mark.parametrize("case", replicas(None))
def test_of_declared_replicas_the_first_is_saved(case, outcomes):
    assert outcomes[case] is None, outcomes[case]


@pytest.mark.parametrize("case", failures(None))
def test_one_failing_rank_stops_all_and_leaves_the_earlier_save(case, outcomes):
    assert outcomes[case] is None, outcomes[case]


def die_while_writing(folder, victim):
    model, stock, calls = paraminit.shard(jobs.lazy(seed=5)), os.pwrite, iter(range(9999))

    def pwrite(*args):
        if dist.get_rank() == victim and next(calls) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(*args)

    with mock.patch.object(os, "pwrite", pwrite), mock.patch.object(streaming, "CHUNK_BYTES", 512):
        paraminit.save(model, folder, max_shard_size="20KB")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_earlier_save_whole(victim, tmp_path):
    jobs.plain().save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(AssertionError, match=r"died|Connection"):
        run_ranks(2, die_while_writing, tmp_path, victim)
    assert before.items() <= contents(tmp_path).items()
    paraminit.save(jobs.plain(), tmp_path)
    assert contents(tmp_path).keys() == before.keys() and is_tidy(tmp_path)
