"""The private parts of torch that the other tests do not show to be in place."""

import torch

from paraminit._compat import torch_ops

aten = torch.ops.aten


def test_written_arguments_are_found_by_position_and_by_name():
    a, b = torch.ones(1), torch.ones(1)
    assert [id(t) for t in torch_ops.written_arguments(aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert [id(t) for t in torch_ops.written_arguments(aten.neg.out, (a,), {"out": b})] == [id(b)]
    assert not list(torch_ops.written_arguments(aten.t.default, (a,), {}))


def test_composite_operators_are_told_from_views():
    assert torch_ops.has_composite_kernel(aten.to.dtype)
    assert not torch_ops.has_composite_kernel(aten.t.default)


def test_an_autocast_block_is_seen_and_left_as_it_was():
    with torch.autocast("cpu"):
        assert torch_ops.in_autocast_block()
    assert not torch_ops.in_autocast_block()
