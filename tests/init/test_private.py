from torch import nn

from paraminit.init import _private


def test_a_hook_is_removed_by_value():
    calls, model = [], nn.Identity()
    first, second = (lambda *_: calls.append(1)), (lambda *_: calls.append(2))
    model.register_forward_pre_hook(first), model.register_forward_pre_hook(second)
    _private.remove_forward_pre_hook(model, first)
    model(None)
    assert calls == [2]
