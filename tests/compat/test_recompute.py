"""What this folder assumes of torch's private parts. The engines' are tested on real ranks."""

import weakref

import torch
from torch import nn

from paraminit._compat import torch_module, torch_ops, torch_tensor, torch_trace

aten = torch.ops.aten


def test_writes_are_counted_and_their_targets_named():
    x, y = torch.ones(2), torch.ones(2)
    assert torch_tensor.version(x.add_(1)) == torch_tensor.version(y) + 1
    assert torch_ops.written_arguments(aten.add.Tensor, (x, y), {}) == []
    [written] = torch_ops.written_arguments(aten.add.out, (x, x), {"out": y})
    assert written is y
    assert torch_ops.named_arguments(aten.add.Tensor, (x, y), {})["alpha"] == 1


def test_views_share_a_storage_and_know_their_parameter():
    weight = nn.Parameter(torch.ones(2, 2))
    first, second = torch_tensor.storages([weight, weight.t()])
    assert first is second
    assert torch_tensor.is_weight(weight.t()) and not torch_tensor.is_weight(weight * 2)


def test_the_tensors_of_a_storage_are_counted_until_after_their_finalizers():
    memory, counts = (tensor := torch.ones(2)).untyped_storage(), []
    assert torch_tensor.is_view(tensor[:1]) and not torch_tensor.is_view(tensor.data)
    weakref.finalize(tensor, lambda: counts.append(torch_tensor.users_of(memory)))
    del tensor
    assert counts == [1] and torch_tensor.users_of(memory) == 0


def test_a_module_keeps_its_hooks_and_compiled_call_where_expected():
    module = nn.Linear(1, 1)
    tables = {name for name in vars(module) if name.endswith("ward_hooks") or "ward_pre" in name}
    assert tables - {"_forward_pre_hooks_with_kwargs"} == set(torch_module.HOOK_TABLES)
    module.compile(backend="eager")
    assert torch_module.COMPILED_CALL in vars(module)


def test_tracing_is_noticed():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = [torch_trace.is_being_traced()]
    make_fx(lambda x: seen.append(torch_trace.is_being_traced()) or x)(torch.ones(1))
    assert seen == [False, True]
