from torch import nn

from paraminit._compat import torch_module


def test_a_hook_is_removed_by_value():
    calls, model = [], nn.Identity()
    first, second = (lambda *_: calls.append(1)), (lambda *_: calls.append(2))
    model.register_forward_pre_hook(first), model.register_forward_pre_hook(second)
    torch_module.remove_forward_pre_hook(model, first)
    model(None)
    assert calls == [2]
