"""`InitContext(group=)`: one stream, shared searches, and no rank left waiting."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from paraminit import InitContext, materialize, rng
from tests.oracle import assert_same
from tests.ranks import run_ranks
from tests.truncation import trunc_normal_

RANKS, SHAPE = 3, (700, 401)
NUMEL = SHAPE[0] * SHAPE[1]


def weights(count=2, generator=None):
    def one():
        return trunc_normal_(torch.empty(SHAPE), a=-2, b=2, generator=generator)

    return nn.ParameterList(one() for _ in range(count))


def together(**options):
    return InitContext(group=dist.group.WORLD, **options)


def plainly(build, seed=0):
    torch.manual_seed(seed)
    return build()


def searches_are_split(rank):
    plain, state = plainly(weights), torch.get_rng_state()
    count = rng.Rounds.count_rejected
    with mock.patch.object(rng.Rounds, "count_rejected", autospec=True, side_effect=count) as spy:
        model = plainly(together(lazy=True)(weights))
    parts = [call.args[2] - call.args[1] for call in spy.call_args_list]
    assert parts == pytest.approx([NUMEL / RANKS] * 2, abs=1)
    assert torch.equal(torch.get_rng_state(), state)
    report = materialize(model)
    assert_same(model, plain)
    assert f"{RANKS} ranks" in report["0"].slow_path


def stages_that_were_seeded_apart_are_parts_of_one_model(rank):
    def stage():
        return nn.ParameterList([weights(RANKS)[rank]])

    for lazy in (True, False):
        plain, own = plainly(stage), torch.manual_seed(rank).get_state()
        with together(lazy=lazy):
            model = stage()
        assert torch.equal(torch.get_rng_state(), own) == (rank > 0)
        materialize(model)
        assert_same(model, plain)


def what_a_rank_draws_for_itself_stays_its_own(rank):
    def build():
        own = weights(rank, torch.Generator().manual_seed(rank))  # none on the first rank
        return nn.ModuleList([weights(1), own, weights(1)])

    assert_same(plainly(together()(build)), plainly(build))


def a_seed_set_in_the_block_holds_after_it(rank):
    plainly(weights, seed=10 + rank)
    state = torch.get_rng_state()
    torch.manual_seed(rank)
    with together():
        plainly(weights, seed=10 + rank)
    assert torch.equal(torch.get_rng_state(), state)


def raised_on_all(rank, kind):
    return pytest.raises(kind) if rank == 1 else pytest.raises(RuntimeError, match="rank 1 failed")


def an_error_reaches_the_others_wherever_they_are(rank):
    for kind in (KeyError, KeyboardInterrupt):
        for done in range(3):
            with raised_on_all(rank, kind), together(lazy=True):
                weights(done if rank == 1 else 2)
                if rank == 1:
                    raise kind


def an_error_in_a_search_reaches_the_others(rank):
    broken = mock.patch.object(rng.Rounds, "count_rejected", side_effect=MemoryError)
    with broken if rank == 1 else contextlib.nullcontext():
        with raised_on_all(rank, MemoryError), together():
            with contextlib.suppress(RuntimeError):  # even if they try to go on
                weights()


def a_bad_argument_reaches_the_others(rank):
    with raised_on_all(rank, ValueError), together(device="nowhere" if rank == 1 else "cpu"):
        weights()


def an_error_while_filling_reaches_the_others(rank):
    broken = mock.patch.object(rng.Rounds, "fill", side_effect=MemoryError)
    with broken if rank == 1 else contextlib.nullcontext():
        with raised_on_all(rank, RuntimeError), together():
            model = weights(1)  # noqa: F841


def only_the_outermost_block_takes_a_group(rank):
    with InitContext(), pytest.raises(ValueError, match="outermost"), together():
        pass


CASES = [
    an_error_reaches_the_others_wherever_they_are,
    an_error_in_a_search_reaches_the_others,
    a_bad_argument_reaches_the_others,
    an_error_while_filling_reaches_the_others,
    only_the_outermost_block_takes_a_group,
    searches_are_split,
    stages_that_were_seeded_apart_are_parts_of_one_model,
    what_a_rank_draws_for_itself_stays_its_own,
    a_seed_set_in_the_block_holds_after_it,
]


def all_cases():
    for case in CASES:
        case(dist.get_rank())


def test_ranks_run_blocks_together():
    run_ranks(RANKS, all_cases)


def as_one_of_many():
    dist.init_process_group("fake", rank=5, world_size=4096, store=FakeStore())
    assert_same(plainly(together()(weights)), plainly(weights))


def test_a_rank_of_the_fake_backend_searches_alone():
    run_ranks(1, as_one_of_many, backend=None)


def test_a_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="not a process group"):
        InitContext(group=[0, 1])
