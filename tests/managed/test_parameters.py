import copy
import gc
import io
import pickle
import pickletools
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach

from paraminit import InitContext, ManagedParameter, is_lazy, materialize, unpatch
from tests.oracle import assert_exact, assert_same, lazily, llama, module, plainly

built = InitContext()(llama)


def names(pairs):
    return [name for name, _ in pairs]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_parameters_are_real_subclass_instances():
    model = built()
    assert {type(p) for p in model.parameters()} == {ManagedParameter}
    assert all(isinstance(p, ManagedParameter) for p in lazily(llama).parameters())
    assert type(model.lm_head) is nn.Linear
    assert type(model.lm_head.weight * 2) is torch.Tensor
    assert repr(model.lm_head.weight) == repr(nn.Parameter(model.lm_head.weight.data))


def test_optimizers_take_their_foreach_kernels(monkeypatch):
    optimizer = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimizer, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert _default_to_fused_or_foreach(list(built().parameters()), False) == (False, True)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_parameter_can_be_made_from_a_managed_one(lazy):
    model = plainly(InitContext(lazy=lazy)(lambda: nn.Linear(20, 3)))
    model.twin = nn.Parameter(model.weight, requires_grad=False)
    model.same_type = type(model.weight)(model.bias.data)
    assert is_lazy(model.twin) == is_lazy(model.same_type) == lazy
    materialize(model)
    assert model.twin.data_ptr() == model.weight.data_ptr() and not model.twin.requires_grad
    assert type(model.same_type) is ManagedParameter


@pytest.mark.parametrize(
    "arguments", [{}, {"prefix": "x"}, {"recurse": False}, {"remove_duplicate": False}]
)
def test_stock_arguments_give_the_stock_answer(arguments):
    model = built()
    stock = list(nn.Module.named_parameters(model, **arguments))
    assert list(model.named_parameters(**arguments)) == stock
    assert names(model.named_parameters(**arguments, trainable=True)) == names(stock)
    assert names(model.managed_named_parameters(**arguments)) == names(stock)


def test_filters_choose_among_the_parameters():
    model = lazily(llama)
    model.model.norm.requires_grad_(False)
    model.extra = nn.Parameter(torch.zeros(1))
    assert names(model.named_parameters(trainable=False)) == ["model.norm.weight"]
    assert names(model.named_parameters(lazy=False)) == ["extra"]
    assert names(model.named_parameters(pattern="lm_head")) == ["lm_head.weight"]
    assert len(list(model.parameters(pattern=r"layers\.1\..*proj", lazy=True))) == 7
    assert "extra" not in names(model.managed_named_parameters())
    assert len(list(model.managed_parameters(trainable=True))) == 19


def test_unregistered_parameters_come_only_when_asked_for():
    @module
    def hiding(self):
        self.weight = nn.Parameter(torch.ones(2))
        self.hidden = [nn.Parameter(torch.ones(2)), self.weight, torch.ones(2)]

    with InitContext():
        model = nn.Sequential(hiding())
    assert names(model.named_parameters()) == ["0.weight"]
    assert names(model.named_parameters(unregistered=True)) == ["0.weight", "0.hidden.0"]


def test_a_class_keeps_its_own_parameters_method():
    class Own(nn.Linear):
        def parameters(self, recurse=True):
            return [self.bias]

    assert len(InitContext()(Own)(2, 3).parameters()) == 1


def test_the_parameters_of_a_temporary_model_can_be_listed():
    assert len(list(built().parameters())) == len(list(built().managed_parameters())) == 20


@pytest.mark.parametrize("lazy", [False, True])
def test_dropping_a_model_frees_it_at_once(no_collector, lazy):
    model = InitContext(lazy=lazy)(lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))()
    materialize(model)
    storage = weakref.ref(model[0].weight.untyped_storage())
    parts = [weakref.ref(part) for part in (model, model[0], model[0].weight)]
    del model
    assert [part() for part in (*parts, storage)] == [None] * 4


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_independent(duplicate, lazy):
    model = plainly(InitContext(lazy=lazy)(llama))
    twin = duplicate(model)
    model.lm_head.weight.data.zero_()
    del model
    materialize(twin)
    assert_same(twin, plainly(llama))
    assert list(twin.managed_parameters()) == list(nn.Module.parameters(twin))


def test_a_parametrized_module_can_be_copied():
    model, _ = assert_exact(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    assert len(list(copy.deepcopy(model).parameters())) == 3


@pytest.mark.parametrize("lazy", [False, True])
def test_a_saved_state_dict_loads_without_paraminit(lazy):
    state = plainly(InitContext(lazy=lazy)(llama)).state_dict()
    assert "paraminit" not in str(
        [argument for _, argument, _ in pickletools.genops(pickle.dumps(state))]
    )
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    fresh = llama()
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert_same(fresh, plainly(llama))


def test_the_patch_can_be_removed():
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    model = plainly(InitContext()(build))
    unpatch(model)
    assert b"paraminit" not in pickle.dumps(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert vars(model[0]).keys() == vars(build()[0]).keys()
    assert_same(model, plainly(build))
    with pytest.raises(ValueError, match="materialize"):
        unpatch(lazily(llama))


class Introspective(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).dtype)) + self.weight.detach().sum()


def test_compile_traces_the_whole_model():
    plain, (model, _) = (
        plainly(lambda: Introspective(4, 4)),
        assert_exact(lambda: Introspective(4, 4)),
    )
    x = torch.randn(2, 4, dtype=torch.float64)
    torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
    plain(x).sum().backward()
    assert torch.equal(model.weight.grad, plain.weight.grad)


@pytest.mark.filterwarnings("ignore")
def test_export_and_script_accept_the_model():
    model, x = InitContext()(lambda: nn.Sequential(nn.Linear(4, 4)))(), torch.randn(2, 4)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("lazy", [False, True])
def test_to_keeps_the_parameter_objects(lazy, swap):
    model = plainly(InitContext(lazy=lazy)(llama))
    before = list(model.parameters())
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        model.to("cpu").to(torch.bfloat16)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert is_lazy(model) == lazy
    materialize(model)
    assert_same(model, plainly(llama).to(torch.bfloat16))
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


class Tagged(nn.Parameter):
    def __new__(cls, data, requires_grad=True, tag=None):
        return super().__new__(cls, data, requires_grad)

    def __init__(self, data, requires_grad=True, tag=None):
        self.tag = tag


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_classes_attributes_hooks_and_references_survive(dtype):
    calls = []

    @module
    def marked(self):
        self.weight = nn.Parameter(torch.randn(20))
        self.weight.no_decay = True
        self.weight.register_hook(lambda grad: grad * 3)
        self.weight.register_post_accumulate_grad_hook(calls.append)
        self.tagged = Tagged(torch.randn(20), tag="mine")

    model = lazily(marked, dtype=dtype)
    earlier, weak = model.weight, weakref.ref(model.weight)
    assert is_lazy(model.tagged) and isinstance(copy.deepcopy(model).tagged, Tagged)
    materialize(model)
    assert earlier is model.weight is weak() and vars(earlier) == {"no_decay": True}
    assert type(model.tagged) is Tagged and model.tagged.tag == "mine"
    earlier.sum().backward()
    assert earlier.grad.eq(3).all() and len(calls) == 1
