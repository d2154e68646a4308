"""What this folder assumes of torch's private parts. The engines' are tested on real ranks."""

import torch
from torch import nn

from paraminit.recompute import _private

aten = torch.ops.aten


def test_writes_are_counted_and_their_targets_named():
    x, y = torch.ones(2), torch.ones(2)
    assert _private.version(x.add_(1)) == _private.version(y) + 1
    assert _private.written_arguments(aten.add.Tensor, (x, y), {}) == []
    [written] = _private.written_arguments(aten.add.out, (x, x), {"out": y})
    assert written is y
    assert _private.named_arguments(aten.add.Tensor, (x, y), {})["alpha"] == 1


def test_views_share_a_storage_and_know_their_parameter():
    weight = nn.Parameter(torch.ones(2, 2))
    first, second = _private.storages([weight, weight.t()])
    assert first is second
    assert _private.is_weight(weight.t()) and not _private.is_weight(weight * 2)


def test_a_module_keeps_its_hooks_and_compiled_call_where_expected():
    module = nn.Linear(1, 1)
    tables = {name for name in vars(module) if name.endswith("ward_hooks") or "ward_pre" in name}
    assert tables - {"_forward_pre_hooks_with_kwargs"} == set(_private.HOOK_TABLES)
    module.compile(backend="eager")
    assert _private.COMPILED_CALL in vars(module)


def test_tracing_is_noticed():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = [_private.is_being_traced()]
    make_fx(lambda x: seen.append(_private.is_being_traced()) or x)(torch.ones(1))
    assert seen == [False, True]
