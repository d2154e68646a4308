import pytest
import torch

from paraminit import InitContext, is_lazy, materialize
from paraminit.tape import Placeholder
from tests.norms.common import change, mixed_model, sample, shard_and_change
from tests.ranks import run_ranks


def build():
    model = mixed_model()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 1.0, 0.3)
    return model


def plain():
    torch.manual_seed(0)
    return build(), torch.get_rng_state()


@pytest.mark.parametrize("inside", [False, True], ids=["after-the-block", "inside-the-block"])
def test_a_lazy_model_stays_lazy_and_gets_the_same_weights(inside):
    expected, state = plain()
    torch.manual_seed(0)
    with InitContext(lazy=True):
        model = build()
        if inside:
            change(model)
    if not inside:
        change(model)
    assert all(map(is_lazy, model.parameters()))
    assert torch.equal(torch.get_rng_state(), state)
    materialize(model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(sample()), expected(sample()))


def test_no_operator_touches_a_lazy_tensor(monkeypatch):
    with InitContext(lazy=True):
        model = build()
    calls = []
    with monkeypatch.context() as patch:
        spy = classmethod(lambda cls, operator, *_: calls.append(operator) or 1 / 0)
        patch.setattr(Placeholder, "__torch_dispatch__", spy)
        change(model)
        assert not calls
        with pytest.raises(ZeroDivisionError):
            model[2].weight.sum()


def shard_lazily():
    outputs = []
    for first in (True, False):
        torch.manual_seed(0)
        with InitContext(lazy=True):
            model = build()
        shard_and_change(model, first)
        assert all(map(is_lazy, model.parameters()))
        materialize(model)
        outputs.append(model(sample()).detach())
    return outputs


def test_a_lazy_model_may_be_changed_before_or_after_sharding():
    expected = plain()[0](sample())
    for outputs in run_ranks(2, shard_lazily):
        torch.testing.assert_close(outputs, [expected] * 2)
