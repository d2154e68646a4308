"""The private parts of torch that the other tests do not show to be in place."""

import torch

from paraminit.precision.upcasting import _private

aten = torch.ops.aten


def test_written_arguments_are_found_by_position_and_by_name():
    a, b = torch.ones(1), torch.ones(1)
    assert [id(t) for t in _private.written(aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert [id(t) for t in _private.written(aten.neg.out, (a,), {"out": b})] == [id(b)]
    assert not list(_private.written(aten.t.default, (a,), {}))


def test_composite_operators_are_told_from_views():
    assert _private.is_composite(aten.to.dtype)
    assert not _private.is_composite(aten.t.default)


def test_an_autocast_block_is_seen_and_left_as_it_was():
    with torch.autocast("cpu"):
        assert _private.in_autocast_block()
    assert not _private.in_autocast_block()
