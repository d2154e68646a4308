import random

import pytest
import torch

from paraminit import rng
from paraminit.rng import native, sparse
from tests.rng.common import FLOATS, about_to_give, eager, needs_avx2, planned, same_bits, seeded

pytestmark = pytest.mark.usefixtures("either_kernel")


def bounds_in(dtype, low, high):
    return rng.Bounds(*torch.tensor([low, high], dtype=dtype).tolist())


def plainly(draw, bounds, generator):
    """The positions, the values and the number rejected, after each round."""
    positions, values, counts = [], [], []
    while not counts or counts[-1]:
        positions.append(rng.Position.of(generator))
        new = eager(draw, generator)
        values.append(torch.where(rejected(values[-1], bounds), new, values[-1]) if values else new)
        counts.append(int(rejected(values[-1], bounds).sum()))
    return tuple(positions), values, counts


def rejected(values, bounds):
    return (values < bounds.low) | (values > bounds.high)


@pytest.mark.parametrize("seed", range(40))
def test_counts_and_slices_are_those_of_the_plain_loop(seed):
    choose = random.Random(seed)
    dtype, numel = choose.choice(FLOATS), choose.choice([16, 17, 47, 1024, 5003, 20_000])
    mean, std = choose.choice([(0.0, 0.02), (0.3, 1.7), (-5.0, 0.5)])
    below, above = choose.choice([(3, 3), (2, 2), (1, 0.5), (-0.1, 9), (float("inf"), 1.5)])
    bounds = bounds_in(dtype, mean - below * std, mean + above * std)
    kind, params = choose.choice([("normal", (mean, std))] * 5 + [("uniform", (mean, mean + std))])
    draw = planned(kind, numel, dtype, params)
    positions, values, counts = plainly(draw, bounds, seeded(seed, choose.randrange(700)))

    done = choose.randint(1, len(positions))
    rounds, cut = rng.Rounds(draw, bounds, positions[:done]), choose.randrange(numel)
    found = rounds.count_rejected(0, cut) + rounds.count_rejected(cut, numel)
    assert found.tolist() == (counts[done - 1 :] + [0] * len(found))[: len(found)]
    assert rounds.rejects_any_before(numel) == bool(counts[done - 1])
    assert all(rounds.is_followed_by(position) for position in positions[done : done + 1])
    assert not rounds.is_followed_by(positions[0])

    for _ in range(4 if done > 1 else 0):
        stride = choose.randint(1, numel)
        columns = choose.randint(1, stride)
        start = choose.randint(0, numel - columns)
        rows = (numel - columns - start) // stride + 1
        stored = choose.choice([*FLOATS, torch.float8_e4m3fn, torch.int16, torch.complex64])
        out = torch.empty(rows, columns + 3, dtype=stored)[:, :columns]
        rounds.fill(start, out, stride)
        expected = values[done - 1].as_strided((rows, columns), (stride, 1), start)
        assert same_bits(out, expected.to(out.dtype))


def test_a_draw_of_several_chunks_is_stepped_while_dense_and_jumped_when_sparse():
    draw, bounds = planned("normal", 5_000_011, params=(0, 1)), rng.Bounds(-3, 3)
    positions, values, counts = plainly(draw, bounds, seeded())
    assert counts[1] > 10 > counts[2]
    found = rng.Rounds(draw, bounds, positions[:1]).count_rejected(0, draw.numel)
    assert found[: len(counts)].tolist() == counts
    out = torch.empty(draw.numel - 5)
    rng.Rounds(draw, bounds, positions).fill(5, out)
    assert same_bits(out, values[-1][5:])


@pytest.mark.parametrize("limit", [0.01, 2.0, 3.0, 5.0])
def test_the_radius_alone_never_clears_a_pair_that_is_just_out_of_bounds(limit):
    edge = round((1 - torch.tensor(-(limit**2) / 2).double().exp().item()) * 2**24)
    # An angle of zero puts the whole radius into a pair's first element.
    words = [w for at in range(edge - 16, edge + 16, 8) for w in [*range(at, at + 8), *[0] * 8]]
    draw, bounds = planned("normal", 64, params=(0, 1)), bounds_in(torch.float32, -limit, limit)
    expected = int(rejected(eager(draw, about_to_give(words)), bounds).sum())
    assert 0 < expected < 32
    rounds = rng.Rounds(draw, bounds, (rng.Position.of(about_to_give(words)),))
    assert rounds.count_rejected(0, 64)[0] == expected


@needs_avx2
def test_a_native_search_that_is_wrong_gives_way_to_whole_fills(first_use, monkeypatch):
    outside = native.outside
    monkeypatch.setattr(native, "outside", lambda *args: outside(*args)[1:])
    draw, bounds = planned("normal", 5000, params=(0, 1)), rng.Bounds(-2, 2)
    positions, _, counts = plainly(draw, bounds, seeded())
    assert rng.Rounds(draw, bounds, positions[:1]).count_rejected(0, 5000)[0] == counts[0]


@needs_avx2
def test_the_native_search_passes_its_check(either_kernel):
    assert sparse.is_native(planned("normal", 16)) == (either_kernel == "auto")
