"""The private parts of torch that the other tests do not show to be in place."""

import torch
from torch import nn

from paraminit._compat import old_fsdp2, torch_ops
from tests.ranks import run_ranks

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


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.codes = nn.Parameter(torch.arange(4, dtype=torch.uint8), requires_grad=False)

    def forward(self):
        assert (self.scale.dtype, self.codes.dtype) == (torch.bfloat16, torch.uint8)
        return self.scale * self.codes


def shard_integers():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    old_fsdp2.allow_integer_parameters()
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    model = fully_shard(Lookup(), mesh=mesh, mp_policy=policy)
    model().sum().backward()
    assert not model.codes.requires_grad
    return model.scale.grad.full_tensor().tolist()


def test_fsdp2_shards_integer_parameters_and_never_casts_them():
    assert run_ranks(2, shard_integers) == [[0, 1, 2, 3]] * 2
