from torch import nn

from paraminit.init import _private


def test_modules_keep_their_members_where_we_look():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert list(_private.children_of(model)) == ["0"]
    assert list(_private.parameters_of(model[0])) == ["weight", "bias"]
    assert "running_mean" in _private.buffers_of(model[0])


def test_a_hook_is_removed_by_value():
    calls, model = [], nn.Identity()
    first, second = (lambda *_: calls.append(1)), (lambda *_: calls.append(2))
    model.register_forward_pre_hook(first), model.register_forward_pre_hook(second)
    _private.remove_forward_pre_hook(model, first)
    model(None)
    assert calls == [2]
