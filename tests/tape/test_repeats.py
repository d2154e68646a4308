"""A table that many layers compute alike is computed once."""

from unittest import mock

import torch
from torch import nn

from paraminit import materialize
from paraminit.tape.tensor.cell import Cell
from tests.oracle import assert_exact, lazily


def table(base=10.0, start=0, dtype=torch.float32):
    angles = torch.outer(torch.arange(start, start + 256), base ** -torch.linspace(0, 1, 64))
    return angles.cos().to(dtype)


def holding(tables):
    model = nn.Module()
    for number, values in enumerate(tables):
        model.register_buffer(f"table{number}", values)
    return model


def test_equal_tables_are_computed_once_and_share_no_memory():
    def build():
        return holding(torch.arange(1 << 14).float().sin() for _ in range(4))

    assert_exact(build)
    model = lazily(build)
    with mock.patch.object(Cell, "compute", autospec=True, side_effect=Cell.compute) as compute:
        report = materialize(model)
    assert compute.call_count == 1 and len(report.slow) == 4
    assert len({buffer.data_ptr() for buffer in model.buffers()}) == 4


def test_tables_that_differ_in_anything_keep_their_values():
    def tables():
        yield from (table(), table(), table(base=11.0), table(start=1), table(dtype=torch.half))
        yield from (table().mul_(torch.tensor([scale])) for scale in (2.0, 3.0))
        yield from (table().t().contiguous(), table().add_(torch.rand(1)))
        yield from (torch.rand(1 << 14).sin() for _ in range(2))
        for row in range(2):
            (values := table())[row] = 0
            yield values

    assert_exact(lambda: holding(tables()))
