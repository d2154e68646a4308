import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paraminit import HookRegistry, ModelHook


class Logged(ModelHook):
    def __init__(self, name, log, fails_in=None):
        self.name, self.log, self.fails_in = name, log, fails_in

    def step(self, step):
        self.log.append(f"{step} {self.name}")
        if step == self.fails_in:
            raise ZeroDivisionError

    def initialize(self, module):
        self.step("initialize")

    def pre_forward(self, module, args, kwargs):
        self.step("pre")

    def post_forward(self, module, output):
        self.step("post")

    def cleanup(self, module):
        self.step("cleanup")

    def remove(self, module):
        self.step("remove")


class Shift(ModelHook):
    """Two of these give another result in any other order."""

    def __init__(self, amount):
        self.amount = amount

    def pre_forward(self, module, args, kwargs):
        return (args[0] * 2 + self.amount,), kwargs

    def post_forward(self, module, output):
        return output * 3 + self.amount

    def cleanup(self, module):
        pass


class Counter(ModelHook):
    calls = 0

    def post_forward(self, module, output):
        self.calls += 1

    def reset(self, module):
        self.calls = 0


def hooked(module, **hooks):
    for name, hook in hooks.items():
        HookRegistry(module).register(name, hook)
    return module


@given(st.lists(st.sampled_from("abcd"), max_size=12))
def test_hooks_nest_after_any_series_of_additions_and_removals(toggles):
    module, log, names = nn.Identity(), [], []
    registry = HookRegistry(module)
    for name in toggles:
        if name in names:
            registry.remove(name)
            names.remove(name)
        else:
            registry.register(name, Logged(name, log))
            names.append(name)
    log.clear()
    module(1)
    assert list(registry) == names
    assert log == [f"pre {name}" for name in names] + [
        f"{step} {name}" for name in reversed(names) for step in ("post", "cleanup")
    ]


def test_a_hook_can_change_keyword_arguments():
    class Negate(ModelHook):
        def pre_forward(self, module, args, kwargs):
            return args, {"input": -kwargs["input"]}

    assert hooked(nn.Identity(), negate=Negate())(input=3) == -3


@pytest.mark.parametrize("fails_in", ["pre", "forward", "post", "cleanup"])
def test_every_hook_cleans_up_once_after_an_exception(fails_in):
    log = []
    module = hooked(nn.Linear(2, 2), a=Logged("a", log), b=Logged("b", log, fails_in))
    with pytest.raises(RuntimeError if fails_in == "forward" else ZeroDivisionError):
        module(torch.ones(3 if fails_in == "forward" else 2))
    assert [line for line in log if "cleanup" in line] == ["cleanup b", "cleanup a"]
    assert "post a" not in log
    HookRegistry(module)["b"].fails_in = None
    module(torch.ones(2))
    assert log[-2:] == ["post a", "cleanup a"]


def test_a_failed_registration_or_removal_changes_nothing():
    log = []
    module = hooked(nn.Identity(), a=Logged("a", log, "remove"))
    registry = HookRegistry(module)
    with pytest.raises(ZeroDivisionError):
        registry.register("b", Logged("b", log, "initialize"))
    with pytest.raises(ZeroDivisionError):
        registry.remove("a")
    with pytest.raises(ValueError, match="already has a hook named 'a'"):
        registry.register("a", Counter())
    with pytest.raises(TypeError, match="a name and a ModelHook"):
        registry.register(Counter(), "c")
    with pytest.raises(KeyError, match="no hook named 'c'"):
        registry.remove("c")
    log.clear()
    module(1)
    assert log == ["pre a", "post a", "cleanup a"]
    assert repr(registry) == "HookRegistry(Identity, {'a': Logged})"


def test_removal_leaves_no_trace():
    model = hooked(nn.Sequential(hooked(nn.Identity(), shift=Shift(1))), shift=Shift(2))
    HookRegistry(model).remove("shift", recurse=True)
    assert vars(model[0]) == vars(nn.Identity())
    assert model(5) == 5


def test_reset_reaches_submodules():
    inner, outer = Counter(), Counter()
    model = hooked(nn.Sequential(hooked(nn.Identity(), count=inner)), count=outer)
    model(1)
    HookRegistry(model).reset(recurse=False)
    assert (inner.calls, outer.calls) == (1, 0)
    HookRegistry(model).reset()
    assert inner.calls == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_hooks_of_its_own(clone):
    module = hooked(nn.Identity(), count=Counter(), shift=Shift(1))
    twin = clone(module)
    assert twin(1) == 10
    assert [HookRegistry(m)["count"].calls for m in (module, twin)] == [0, 1]
    HookRegistry(twin).remove("shift")
    assert (module(1), twin(1)) == (10, 1)


def test_dropping_a_hooked_module_frees_it_at_once():
    gc.disable()
    try:
        module = hooked(nn.Linear(2, 2), shift=Shift(1))
        module(torch.ones(2))
        references = [weakref.ref(x) for x in (module, HookRegistry(module)["shift"])]
        del module
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_hooks_compile_into_one_graph_in_the_same_order():
    model = nn.Sequential(hooked(nn.Linear(2, 2), a=Shift(1), b=Shift(5)))
    x = torch.randn(2)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
