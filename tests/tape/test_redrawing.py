"""A placeholder takes over another's draws, and nothing else changes."""

import copy

import pytest
import torch
from torch import nn

from paraminit import InitContext, materialize, tape
from paraminit.tape.redrawing import can_redraw, redraw


def build(seed):
    torch.manual_seed(seed)
    layer = nn.Linear(40, 30)
    nn.init.trunc_normal_(layer.weight, a=-1.5, b=1.5)
    layer.weight.data[:3].normal_()
    layer.weight.data[-2:] *= layer.weight.data[:2]
    return layer


def lazy(seed):
    with InitContext(lazy=True):
        return build(seed)


def test_a_redrawn_tensor_has_the_others_values_and_a_copy_keeps_its_own():
    first = tape.History(lazy(0).weight)
    # The number of rounds that a truncated draw takes is one of its steps.
    seed = next(n for n in range(1, 99) if tape.History(lazy(n).weight).digest() == first.digest())
    twin = copy.deepcopy(layer := lazy(seed))
    assert can_redraw(layer.weight)
    redraw(layer.weight, first.positions)
    materialize(nn.ModuleList([layer, twin]))
    assert torch.equal(layer.weight, build(0).weight)
    assert torch.equal(layer.bias, build(seed).bias)
    assert torch.equal(twin.weight, build(seed).weight)


@pytest.mark.parametrize("change", [nn.init.orthogonal_, lambda weight: weight[:5]])
def test_a_part_of_a_storage_or_a_whole_operator_cannot_be_redrawn(change):
    assert not can_redraw(change(lazy(0).weight))
