"""Boxes from DeepSpeed's affine maps, against the views that DeepSpeed itself takes."""

import json
import math
import random

import pytest
import torch

from paraminit.weights.affine import Regions, shard_shape

affine = pytest.importorskip("deepspeed.checkpoint.affine")


def _widths(rng, total, ranks):
    cuts = sorted(rng.randint(0, total) for _ in range(ranks - 1))
    return [stop - start for start, stop in zip([0, *cuts], [*cuts, total], strict=True)]


def _strided_map(rng, shape, dim, ranks):
    """Each rank takes every `ranks`-th index, and stores its dimensions in another order."""
    shapes, pieces = {}, {}
    for rank in range(ranks):
        part = torch.empty(shape)[(slice(None),) * dim + (slice(rank, None, ranks),)]
        order = rng.sample(range(len(shape)), len(shape))
        shard = part.permute(order).contiguous()
        back = shard.permute([order.index(axis) for axis in range(len(shape))])
        views = part.storage_offset(), part.stride(), 0, back.stride()
        shapes[rank] = shard.shape
        pieces[rank] = [affine.AffinePiece(part.shape, *views, [rank], scale=0.5)]
    return affine.ParamAffineMap(shape, shapes, pieces)


def _random_map(rng):
    shape, ranks = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))], rng.randint(1, 4)
    dim, kind = rng.randrange(len(shape)), rng.randrange(6)
    if kind == 0:
        return affine.replicated_map(shape, ranks)
    if kind == 1:
        return affine.contiguous_split_map(shape, _widths(rng, shape[dim], ranks), dim)
    if kind == 2:
        return _strided_map(rng, shape, dim, ranks)
    sizes = [rng.randint(1, 6) for _ in range(rng.randint(2, 3))]
    shape[dim], widths = sum(sizes), [_widths(rng, size, ranks) for size in sizes]
    if kind == 3:
        return affine.sub_param_map(shape, sizes, widths, dim)
    if kind == 4:
        segments = [(size, number > 0) for number, size in enumerate(sizes)]
        return affine.segmented_map(shape, segments, dim, ranks, widths[:1])
    shape[dim], blocks = sizes[0] * ranks * 2, rng.sample(range(ranks * 2), ranks * 2)
    by_rank = {rank: blocks[rank::ranks] for rank in range(ranks)}
    return affine.block_gather_map(shape, by_rank, sizes[0], dim)


def _check(regions, memory, whole):
    """Every element of `memory` is in one box, at the place that its value names."""
    boxes = regions.on(memory)
    assert all(torch.equal(whole[box], values) for box, values in boxes)
    found = sorted(value for _, values in boxes for value in values.flatten().tolist())
    assert found == sorted(memory.flatten().tolist())


@pytest.mark.parametrize("seed", range(4))
def test_boxes_hold_what_deepspeeds_views_do(seed):
    rng = random.Random(seed)
    for _ in range(100):
        described = _random_map(rng)
        stored, logical = json.loads(json.dumps(described.to_dict())), described.logical_shape
        shape = rng.choice([logical, (math.prod(logical[:-1]), logical[-1]), logical[::-1]])
        whole = torch.arange(described.numel).view(shape)
        counts = torch.zeros_like(whole)
        for rank, pieces in described.pieces_by_rank.items():
            shard = torch.full(shard_shape(stored, rank), -1)
            for piece in pieces:
                piece.dest_view(shard).copy_(piece.source_view(whole))
            regions = Regions.of_map(stored, rank, shape)
            assert {part.scale for part in regions.parts} <= {piece.scale for piece in pieces}
            _check(regions, shard, whole)
            _check(regions, torch.stack([shard, -shard], -1)[..., 0], whole)
            start, stop = sorted(rng.randint(0, shard.numel()) for _ in range(2))
            _check(regions.in_range(start, stop), shard.flatten()[start:stop], whole)
            for part in regions.without_repeats().parts:
                counts[part.box] += 1
        assert (counts == 1).all()


def test_a_large_split_takes_few_boxes():
    stored = affine.contiguous_split_map((8192, 28672), [14336] * 2, 1).to_dict()
    regions = Regions.of_map(stored, 1)
    assert [part.box for part in regions.parts] == [(slice(0, 8192), slice(14336, 28672))]
    assert len(regions.in_range(1_000_001, 90_000_001).parts) == 3


def test_a_scalar_is_one_box():
    regions = Regions.everything(())
    assert regions.in_range(0, 1).on(torch.tensor([3.0])) == [((), 3.0)]
    assert not regions.in_range(1, 2).parts


def test_a_damaged_map_is_refused():
    stored = affine.contiguous_split_map((4, 4), [2, 2], 0).to_dict()
    with pytest.raises(ValueError, match="does not fit"):
        Regions.of_map(stored, 0, (4, 5))
    stored["ranks"][1]["pieces"][0]["source"][0] += 1
    with pytest.raises(ValueError, match="outside"):
        Regions.of_map(stored, 1)
