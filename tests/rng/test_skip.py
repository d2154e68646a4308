import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paraminit._compat import torch_rng
from paraminit.rng import Position, jump, native, skip
from tests.rng.common import FLOATS, eager, needs_compiler, planned, seeded

pytestmark = pytest.mark.usefixtures("either_kernel")


def assert_skips_as_torch_draws(draw, generator):
    before = generator.get_state()
    oracle = torch.Generator().set_state(before)
    position = skip(generator, draw)
    eager(draw, oracle)
    assert torch.equal(generator.get_state(), oracle.get_state())
    assert torch.equal(position.generator().get_state(), before)


@settings(max_examples=40)
@given(
    st.integers(0, 2**64 - 1),
    st.lists(
        st.tuples(
            st.sampled_from(["normal", "uniform"]),
            st.integers(16, 3000) | st.integers(16, 200_000),
            st.sampled_from(FLOATS),
            st.integers(0, 2),
        ),
        max_size=4,
    ),
)
def test_state_is_what_the_fills_would_leave(seed, steps):
    generator = seeded(seed)
    for kind, numel, dtype, scalar_normals in steps:
        torch.randn(scalar_normals, generator=generator)  # an odd count leaves one cached
        assert_skips_as_torch_draws(planned(kind, numel, dtype), generator)


@pytest.mark.parametrize("used", [0, 1, 623, 624])
def test_state_is_right_at_the_edges_of_a_block(used):
    for numel in (0, 1, 623, 624, 625, 624 * 421, 624 * 1700, 624 * 1700 + 1):
        assert_skips_as_torch_draws(planned("uniform", numel), seeded(3, used))


def test_a_long_jump_lands_where_torch_steps_to():
    assert_skips_as_torch_draws(planned("uniform", 12_345_678), seeded(4, 5))


def test_huge_jumps_add_up():
    once, twice = seeded(), seeded()
    skip(once, planned("uniform", 405 * 10**9))
    skip(twice, planned("uniform", 5 * 10**9 + 7))
    skip(twice, planned("uniform", 400 * 10**9 - 7))
    assert torch.equal(once.get_state(), twice.get_state())


@needs_compiler
def test_native_and_numpy_jumps_agree(either_kernel):
    if either_kernel == "torch":
        pytest.skip("compares the two kernels")
    for count in (2**21 + 1, 3**21, 7**19):
        ours, numpys = seeded(count).get_state(), seeded(count).get_state()
        torch_rng.advance(ours, count, native.kernel().library.move_window)
        torch_rng.advance(numpys, count, jump.move_window)
        assert torch.equal(ours, numpys)


def test_reseeding_and_other_generators_between_skips_are_noticed():
    draw, first, second = planned("normal", 100), seeded(1), seeded(2)
    for generator in (first, second, first, first):
        assert_skips_as_torch_draws(draw, generator)
    assert_skips_as_torch_draws(draw, first.manual_seed(1))


def test_threads_that_share_a_generator_get_separate_stretches():
    draw, shared, alone = planned("uniform", 1000), seeded(), seeded()
    with ThreadPoolExecutor(4) as pool:
        positions = list(pool.map(lambda _: skip(shared, draw), range(100)))
    assert {p.digest() for p in positions} == {skip(alone, draw).digest() for _ in range(100)}


def test_small_draws_share_anchors_and_large_ones_have_their_own():
    generator, small, large = seeded(), planned("normal", 768), planned("normal", 1 << 20)
    positions = [skip(generator, small) for _ in range(1000)]
    assert len(pickle.dumps(positions)) < 50 * len(positions)
    assert [skip(generator, large).offset for _ in range(2)] == [0, 0]


def test_dropped_positions_leave_nothing_behind():
    generator, draw = seeded(), planned("uniform", 16)
    tracemalloc.start()
    try:
        positions = [skip(generator.manual_seed(seed), draw) for seed in range(200)]
        held = tracemalloc.get_traced_memory()[0]
        del positions
        gc.collect(0)
        assert tracemalloc.get_traced_memory()[0] < held / 5
    finally:
        tracemalloc.stop()


def test_digest_depends_on_the_state_alone():
    generator, draw = seeded(), planned("uniform", 700)
    first, second = skip(generator, draw), skip(generator, draw)
    assert second.digest() == Position.of(seeded(used=700)).digest() != first.digest()
    assert pickle.loads(pickle.dumps(second)).digest() == second.digest()


def test_a_position_keeps_the_cached_normal_sample():
    generator = seeded()
    torch.randn(1, generator=generator)
    copy = Position.of(generator).generator()
    assert torch.equal(torch.randn(3, generator=copy), torch.randn(3, generator=generator))


@pytest.mark.cuda
def test_a_device_generator_is_refused():
    with pytest.raises(ValueError, match="CPU generator"):
        skip(torch.Generator("cuda"), planned("normal", 16))
