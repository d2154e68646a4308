import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paraminit import plan
from paraminit.planner.allocator import reserved_bytes
from tests.planner.test_plan import BATCH, stack

MIB = 2**20


@pytest.mark.parametrize(
    ("moves", "reserved"),
    [
        ([1] * 4096, 2),  # small blocks take 512 bytes each, and share a segment
        ([1] * 4097, 4),
        ([5 * MIB] * 4, 20),  # so do blocks of under 10 MiB
        ([11 * MIB], 12),
        ([30 * MIB, -30 * MIB, 12 * MIB, 18 * MIB], 30),  # a free block is split
        ([30 * MIB, -30 * MIB, 12 * MIB, 18 * MIB, -12 * MIB, -18 * MIB, 30 * MIB], 30),
        ([12 * MIB, 18 * MIB, -12 * MIB, -18 * MIB, 30 * MIB], 60),  # segments do not merge
        ([30 * MIB, 12 * MIB, -30 * MIB, -12 * MIB, 12 * MIB, 30 * MIB], 42),  # the best fit
        ([30 * MIB, -30 * MIB, 1], 32),  # small blocks never take large ones
    ],
)
def test_segments_are_those_of_cudas_allocator(moves, reserved):
    assert reserved_bytes(moves) == reserved * MIB


@given(st.lists(st.integers(1, 50 * MIB), min_size=1, max_size=30), st.randoms())
def test_what_is_reserved_holds_the_peak_and_serves_the_same_step_again(sizes, random):
    moves, live = [], []
    for size in sizes:
        moves.append(size)
        live.append(size)
        while live and random.random() < 0.4:
            moves.append(-live.pop(random.randrange(len(live))))
    moves += [-size for size in live]
    reserved = reserved_bytes(moves)
    assert max(itertools.accumulate(moves)) <= reserved <= sum(sizes) + 20 * MIB * len(sizes)
    assert reserved_bytes([*moves, max(sizes)]) == reserved


def on_a_gpu(config=None, world_size=4, **options):
    inputs = BATCH.repeat(64, 1)
    return plan(
        stack, config, world_size=world_size, example_inputs=inputs, device="cuda", **options
    )


def test_a_job_fits_a_gpu_only_if_what_the_allocator_reserves_does():
    sizes = on_a_gpu().per_rank_bytes
    assert on_a_gpu(memory=sizes["reserved"]).fits
    result = on_a_gpu(memory=sizes["peak"])
    assert not result.fits and "does not fit" in str(result)
    assert all(parts["peak"] < parts["reserved"] for parts in result.engines.values())
    suggested = on_a_gpu(result.suggestion.config, result.suggestion.world_size).per_rank_bytes
    assert suggested["reserved"] == result.suggestion.reserved <= sizes["peak"]


def test_a_pipelines_microbatches_take_each_others_memory():
    sizes = on_a_gpu(pipeline_parallel=4).per_rank_bytes
    assert sizes["peak"] < sizes["reserved"] < 1.5 * sizes["peak"]


def test_the_cpu_keeps_no_cache():
    sizes = plan(stack, world_size=4, example_inputs=BATCH, device="cpu").per_rank_bytes
    assert sizes["reserved"] == sizes["peak"]
