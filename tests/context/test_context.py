import abc
import copy
import dataclasses
import functools
import gc
import inspect
import threading

import pytest
import torch
from torch import nn

from paraminit import (
    InitContext,
    InitMeta,
    ManagedParameter,
    NoEffectWarning,
    NotMaterializedError,
    is_lazy,
    materialize,
)
from tests.oracle import assert_exact, assert_same, cast, lazily, llama, module, plainly


class Listening(InitContext):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def post_init(self, module):
        self.seen.append((type(module).__name__, getattr(module, "done", None)))


def torch_state():
    classes = (nn.Module, nn.Linear, nn.Parameter, torch.Tensor, nn.Sequential)
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return (
        [dict(vars(cls)) for cls in classes],
        modes,
        torch.get_default_device(),
        gc.get_threshold(),
    )


def diamond(metaclass=type):
    class Base(nn.Module, metaclass=metaclass):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

    class Left(Base):
        def __init__(self):
            super().__init__()

    class Right(Base):
        def __init__(self):
            Base.__init__(self)

    class Bottom(Left, Right):
        def __init__(self):
            super().__init__()
            self.done = True

    return Bottom


@pytest.mark.parametrize("metaclass", [type, InitMeta, abc.ABCMeta])
@pytest.mark.parametrize("defined_inside", [False, True])
def test_post_init_runs_once_when_the_most_derived_constructor_returns(metaclass, defined_inside):
    cls = diamond(metaclass)
    with Listening() as context:
        cls = diamond(metaclass) if defined_inside else cls
        cls()
    assert context.seen == [("Linear", None), ("Bottom", True)]
    assert "__wrapped__" not in vars(cls.__init__)
    cls()
    assert len(context.seen) == 2


def dataclass_module():
    @dataclasses.dataclass(eq=False)
    class Net(nn.Module):
        width: int

        def __post_init__(self):
            super().__init__()
            self.layer = nn.Linear(self.width, 2)
            self.done = True

    return Net


@pytest.mark.parametrize("defined_inside", [False, True])
def test_dataclass_modules_are_seen(defined_inside):
    cls = dataclass_module()
    with Listening(lazy=True) as context:
        cls = dataclass_module() if defined_inside else cls
        models = [cls(3), cls(width=4)]
    assert context.seen == [("Linear", None), ("Net", True)] * 2
    assert all(map(is_lazy, models))


def test_a_constructor_from_a_mixin_is_the_most_derived():
    class Mixin:
        def __init__(self, *args):
            super().__init__(*args)
            self.done = True

    class Mixed(Mixin, nn.Linear):
        pass

    class Partial(nn.Linear):
        __init__ = functools.partialmethod(nn.Linear.__init__, 2, 3)

    with Listening() as context:
        Mixed(2, 2), Partial()
    assert context.seen == [("Mixed", True), ("Partial", None)]
    assert "__init__" not in vars(Mixed)


def test_constructors_keep_their_signature():
    expected = inspect.signature(nn.Linear)
    with InitContext():
        assert inspect.signature(nn.Linear) == expected


def test_what_post_init_does_is_recorded():
    class Halving(InitContext):
        def post_init(self, module):
            if isinstance(module, nn.Linear):
                module.weight.data.div_(2)

    model = plainly(Halving(lazy=True)(lambda: nn.Linear(20, 20)))
    assert is_lazy(model)
    materialize(model)
    assert torch.equal(model.weight, plainly(lambda: nn.Linear(20, 20)).weight / 2)


def test_a_decorated_constructor_builds_its_own_module():
    class Net(nn.Module):
        @InitContext(dtype=torch.bfloat16)
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(20))

    assert torch.equal(plainly(Net).weight, plainly(lambda: torch.randn(20)).bfloat16())


def test_nested_blocks_cast_their_own_modules_when_the_outermost_ends():
    def build(inner):
        first = nn.Linear(20, 20)
        with inner:
            second = nn.Linear(20, 20)
        assert second.weight.dtype == torch.float32
        second.weight.data.mul_(1.1)
        return nn.Sequential(first, second, copy.deepcopy(first))

    model = lazily(lambda: build(InitContext(dtype=torch.float16)), dtype=torch.bfloat16)
    assert is_lazy(model[1])
    materialize(model)
    plain = plainly(lambda: build(torch.device("cpu")))
    plain[0].bfloat16(), plain[1].half(), plain[2].bfloat16()
    assert_same(model, plain)


def test_one_context_may_be_entered_again_while_it_is_open():
    context = Listening()
    with context, context:
        model = nn.Linear(2, 2)
    assert context.seen == [("Linear", None)] and not is_lazy(model)
    assert context.report["weight"].bytes == 16


@pytest.mark.parametrize(
    "keep", [nn.LayerNorm, "layer_norm", "1", "1.*", r"^1\.", lambda m: isinstance(m, nn.LayerNorm)]
)
def test_keep_fp32_leaves_what_it_selects(keep):
    with InitContext(dtype=torch.bfloat16, keep_fp32=keep):
        model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    assert [p.dtype for p in model.parameters()] == [torch.bfloat16] * 2 + [torch.float32] * 2


def test_keep_fp32_finds_a_tied_parameter_under_any_name():
    model = lazily(llama, dtype=torch.bfloat16, keep_fp32="lm_head")
    assert model.model.embed_tokens.weight.dtype == torch.float32


def test_keep_fp32_that_matches_nothing_warns():
    with pytest.warns(NoEffectWarning, match="keep_fp32"):
        lazily(llama, dtype=torch.bfloat16, keep_fp32="router")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_torch_is_as_it_was_after_an_exception(error):
    @module
    def failing(self):
        self.layer = nn.Linear(2, 2)
        raise error

    with InitContext():
        nn.Linear(2, 2)
    before = torch_state()
    with pytest.raises(error), InitContext(), InitContext(lazy=True):
        failing()
    assert torch_state() == before
    assert type(nn.Linear(2, 2).weight) is nn.Parameter
    assert_exact(lambda: nn.Linear(20, 20))


def test_a_constructor_that_fails_inside_the_block_is_not_announced():
    with Listening() as context, pytest.raises(TypeError):
        nn.Linear()
    assert context.seen == []


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_another_thread_builds_plainly_and_from_the_right_stream():
    others = []

    def build():
        first = nn.Linear(200, 200)
        others.append(in_thread(lambda: nn.Linear(20, 20)))
        return nn.ModuleList([first, nn.Linear(20, 20)])

    assert_exact(build)
    assert {type(other.weight) for other in others} == {nn.Parameter}
    assert torch.equal(others[0].weight, others[2].weight)


def test_blocks_on_two_threads_end_in_any_order():
    before = torch_state()
    entered, released, built = threading.Event(), threading.Event(), []

    def other():
        with InitContext(dtype=torch.float16):
            entered.set()
            released.wait()
            built.append(nn.Linear(2, 2))

    thread = threading.Thread(target=other)
    with InitContext(lazy=True):
        thread.start()
        entered.wait()
        model = nn.Linear(2, 2)
    released.set()
    thread.join()
    assert is_lazy(model) and model.weight.dtype == torch.float32
    assert type(built[0].weight) is ManagedParameter and built[0].weight.dtype == torch.float16
    assert torch_state() == before


def test_running_a_lazy_model_names_materialize():
    model = lazily(llama)
    message = r"LlamaForCausalLM.forward ran while 20 parameters .*embed_tokens.*materialize"
    with pytest.raises(NotMaterializedError, match=message):
        model(input_ids=torch.zeros(1, 2, dtype=torch.long))
    with pytest.raises(NotMaterializedError):
        model.lm_head(torch.zeros(32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "'gpu' is not a device"),
        ({"device": "meta"}, ValueError, "lazy=True"),
        ({"device": "cuda:99"}, ValueError, "not available.*'auto'"),
        ({"device": torch.bfloat16}, TypeError, r"dtype=\.\.\."),
        ({"dtype": torch.int8}, ValueError, "torch.int8 is not one of"),
        ({"dtype": torch.float8_e4m3fn}, ValueError, "apply_layerwise_upcasting"),
        ({"dtype": "half precision"}, TypeError, "torch.float16"),
        ({"keep_fp32": 3}, TypeError, "selected by class"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        InitContext(**options)


def test_a_meta_default_device_is_refused_unless_a_device_is_given():
    with torch.device("meta"):
        with pytest.raises(ValueError, match="outside any"), InitContext():
            pass
        model = plainly(InitContext("cpu")(llama))
        assert torch.empty(1).is_meta
    assert_same(model, plainly(llama))


def test_the_block_may_sit_under_no_grad_autocast_or_inference_mode():
    for outer in (torch.no_grad(), torch.autocast("cpu"), torch.inference_mode()):
        with outer:
            assert_same(plainly(InitContext()(llama)), plainly(llama))


@pytest.mark.cuda
@pytest.mark.parametrize("lazy", [False, True])
def test_a_model_for_the_gpu_has_the_cpu_values(lazy):
    model = plainly(InitContext("auto", torch.bfloat16, lazy=lazy)(llama))
    materialize(model)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert_same(model, cast(plainly(llama), torch.bfloat16))


def test_a_module_without_tensors_outside_any_model_is_left_as_plain_code_leaves_it():
    with InitContext(lazy=True):
        function = nn.Sequential(nn.ReLU())
    for ours, plain in zip(function.modules(), nn.Sequential(nn.ReLU()).modules(), strict=True):
        assert vars(ours).keys() == vars(plain).keys() and not ours._forward_pre_hooks


def test_only_modules_that_hold_a_lazy_tensor_refuse_to_run():
    real = nn.Linear(2, 2)
    with InitContext(lazy=True):
        model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.ReLU(), real))
    refusing = [name for name, module in model.named_modules() if module._forward_pre_hooks]
    assert refusing == ["", "0", "0.0"]
    compiled = torch.compile(model[1], fullgraph=True, backend="eager")
    assert torch.equal(compiled(torch.ones(2)), real(torch.ones(2)))


@pytest.mark.parametrize("chosen", [(123,), (123, 7, 9)])
def test_the_collectors_thresholds_that_a_block_sets_outlast_it(chosen):
    before = gc.get_threshold()
    try:
        with InitContext():
            gc.set_threshold(*chosen)
        assert gc.get_threshold() == (*chosen, *before[len(chosen) :])
    finally:
        gc.set_threshold(*before)
