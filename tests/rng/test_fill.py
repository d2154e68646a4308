import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paraminit.rng import Position, fill, plan_draw, skip
from tests.rng.common import FLOATS, about_to_give, eager, planned, same_bits, seeded

pytestmark = pytest.mark.usefixtures("either_kernel")


def filled(draw, position, start, count, dtype=None):
    out = torch.empty(count, dtype=dtype or draw.dtype)
    fill(draw, position, start, out)
    return out


@st.composite
def draws(data):
    kind = data(st.sampled_from(["normal", "uniform"]))
    a, b = data(st.floats(-1000, 1000)), data(st.floats(0, 1000) | st.floats(0, 1e-4))
    numel = data(st.integers(16, 80) | st.integers(16, 20_000))
    params = (a, b) if kind == "normal" else (a, max(a, a + b))
    return planned(kind, numel, data(st.sampled_from(FLOATS)), params)


@settings(max_examples=250)
@given(draws(), st.integers(0, 700), st.sampled_from(FLOATS), st.data())
def test_any_box_equals_that_part_of_the_whole(draw, used, dtype, data):
    stride = data.draw(st.integers(1, draw.numel))
    columns = data.draw(st.integers(1, stride))
    rows = data.draw(st.integers(1, draw.numel // stride))
    room = draw.numel - (rows - 1) * stride - columns
    start = data.draw(st.integers(0, room) | st.just(room))
    frame = torch.full((rows + 1, columns + 3), 7.0, dtype=dtype)
    expected = frame.clone()
    whole = eager(draw, seeded(1, used)).to(dtype)
    expected[:rows, 1:-2] = whole.as_strided((rows, columns), (stride, 1), start)
    fill(draw, Position.of(seeded(1, used)), start, frame[:rows, 1:-2], stride)
    assert same_bits(frame, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_slice_around_the_redrawn_end_is_right(dtype):
    draw, position = planned("normal", 37, dtype), Position.of(seeded())
    whole = eager(draw, seeded())
    for start in range(14, 38):
        for stop in {start, max(start, 22), max(start, 33), 37}:
            assert same_bits(filled(draw, position, start, stop - start), whole[start:stop])


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_far_slices_and_wide_gaps_are_right(kind, dtype):
    draw, position = planned(kind, 1_400_003, dtype), Position.of(seeded(2, 9))
    whole = eager(draw, seeded(2, 9))
    for stored in (dtype, torch.bfloat16, torch.int32):
        assert same_bits(
            filled(draw, position, 1_100_001, 300_002, stored), whole[1_100_001:].to(stored)
        )
    for stride in (4100, 300_001):
        out = torch.empty(4, 333, dtype=dtype)
        fill(draw, position, 77, out, stride)
        assert same_bits(out, whole.as_strided((4, 333), (stride, 1), 77))


@pytest.mark.parametrize(
    ("kind", "dtype", "params"),
    [
        ("random", torch.int64, (-5, 50_000)),
        ("random", torch.int64, (0, 2**28 - 1)),
        ("random", torch.int32, (0, 2**28)),
        ("random", torch.int64, (-(2**62), 2**62)),
        ("random", torch.bool, (0, 2)),
        ("random", torch.bfloat16, (0, 200)),
        ("bernoulli", torch.float32, (0.1,)),
        ("bernoulli", torch.bool, (0.9,)),
        ("exponential", torch.float32, (3.0,)),
        ("exponential", torch.float16, (0.5,)),
    ],
)
def test_other_kinds_are_skipped_and_sliced(kind, dtype, params):
    draw = plan_draw(kind, dtype, 5003, params, True)
    if draw is None and kind != "random":
        pytest.skip("this torch hands the fill to MKL")
    generator, oracle = seeded(), seeded()
    position, whole = skip(generator, draw), eager(draw, oracle)
    assert torch.equal(generator.get_state(), oracle.get_state())
    assert same_bits(filled(draw, position, 1234, 3769), whole[1234:])
    low, high = draw.bounds()
    assert low <= whole.double().min() <= whole.double().max() <= high


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("normal", (0.0, 0.02)),
        ("normal", (-0.0, 0.0)),
        ("normal", (1000.1, 1e-3)),
        ("normal", (0.0, 1e-40)),
        ("normal", (0.0, 6e4)),
        ("uniform", (-0.3, 0.7)),
        ("uniform", (2.1, 2.1)),
        ("uniform", (-1e-9, 0.0)),
    ],
)
def test_extreme_words_give_torchs_values_within_the_bounds(kind, params, dtype):
    # Each end of the range as a radius, against each eighth of a turn and its neighbours.
    angles = [(eighth << 21) + nudge & 2**32 - 1 for nudge in (0, -1, 1) for eighth in range(8)]
    groups = [[radius] * 8 + angles[i : i + 8] for radius in (0, 2**32 - 1) for i in (0, 8, 16)]
    words = [word for group in groups for word in group] + [2**32 - 1] * 16 + [0] * 16
    draw = planned(kind, 128, dtype, params)
    whole = eager(draw, about_to_give(words))
    assert same_bits(filled(draw, Position.of(about_to_give(words)), 0, 128), whole)
    low, high = draw.bounds()
    assert low <= whole.double().min() <= whole.double().max() <= high


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_normal_bounds_are_nearly_reached(dtype):
    draw = planned("normal", 16, dtype, (0.0, 1.0))
    half = dtype.itemsize * 2
    largest = eager(draw, about_to_give([2**32 - 1] * half + [0] * half)).max()
    assert largest <= draw.bounds()[1] < 1.01 * largest


def test_a_transposed_tensor_is_filled_in_memory_order():
    draw = plan_draw("uniform", torch.float32, 35, (0.0, 1.0), False)
    expected = torch.empty(5, 7).t().uniform_(generator=seeded())
    assert same_bits(filled(draw, Position.of(seeded()), 0, 35), expected.t())


def test_threads_fill_one_tensor_and_leave_the_default_generator_alone():
    draw, position, out = (
        planned("normal", 1_500_005),
        Position.of(seeded()),
        torch.empty(1_500_005),
    )
    state, step = torch.get_rng_state(), 130_001
    with ThreadPoolExecutor(4) as pool:
        starts = range(0, draw.numel, step)
        list(pool.map(lambda start: fill(draw, position, start, out[start : start + step]), starts))
    assert same_bits(out, eager(draw, seeded()))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_pickled_draw_and_position_give_the_same_values():
    generator, draw = seeded(), planned("normal", 100)
    skip(generator, draw)
    position = skip(generator, draw)
    copies = pickle.loads(pickle.dumps((draw, position)))
    assert same_bits(filled(*copies, 0, 100), eager(draw, position.generator()))


@pytest.mark.parametrize(
    ("start", "out", "row_stride", "complaint"),
    [
        (-1, torch.empty(4), None, "not all among 100"),
        (97, torch.empty(4), None, "not all among 100"),
        (0, torch.empty(3, 4), 49, "not all among 100"),
        (0, torch.empty(3, 4), 3, "shorter than a row"),
        (0, torch.empty(8)[::2], None, "contiguous rows"),
        (0, torch.empty(2, 2, 2), None, "1-D or 2-D"),
        (0, torch.empty(4, device="meta"), None, "CPU tensor"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(start, out, row_stride, complaint):
    with pytest.raises(ValueError, match=complaint):
        fill(planned("normal", 100), Position.of(seeded()), start, out, row_stride)


@pytest.mark.slow
def test_a_billion_normals_match(either_kernel):
    """Enough to meet each of the 2**24 radii and angles about thirty times."""
    if either_kernel == "torch":
        pytest.skip("would compare torch with itself")
    draw, generator = planned("normal", 1 << 22, params=(0.0, 1.0)), seeded()
    for _ in range(256):
        ours = filled(draw, Position.of(generator), 0, draw.numel)
        assert torch.equal(ours, eager(draw, generator))
