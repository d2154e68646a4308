"""Run a library's loading call so that it returns a lazy model.

`load` runs the call inside a lazy `InitContext`. If the call has options that cannot be deferred,
or fails there, it runs as it would without paraminit, and the log says why. A lazy model that runs
before any engine has taken it is filled at that first use.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import bnb, frames, targets, torch_device, zero
from paraminit.context.context import InitContext
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import EnableState
from paraminit.integrations.trainers.zero3 import early_forward, emulation, noted_values
from paraminit.managed import laziness
from paraminit.managed.notes import note_built
from paraminit.managed.record import unpatch
from paraminit.modules.holdings import registered, roots_of, walk
from paraminit.ranks import devices

_NOT_BY_SHARD = "this kind of quantization needs whole weights, which every rank has read"
_SPECIAL_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential", "disk", "meta")

_loaded_lazily: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_this_thread = threading.local()


class _Obstacle(NamedTuple):
    """The reason why a model cannot be loaded lazily. It is empty if there is none."""

    why: str = ""
    quantization: Any = None
    """The config of a checkpoint that has turned out to be quantized."""


class _LoadingContext(InitContext):
    """The `InitContext` around a loading call.

    The call may import the model's code, which may build `nn.Module`s as Python globals. This
    context keeps track of those modules.
    """

    def __init__(self, device: str | None) -> None:
        super().__init__(device, lazy=True)
        self._imports = frames.imports_under_way()
        self._made_by_imports: list[weakref.ref[nn.Module]] = []

    def post_init(self, module: nn.Module) -> None:
        if frames.imports_under_way() > self._imports:
            self._made_by_imports.append(weakref.ref(module))

    def leave_globals_plain(self, model: nn.Module) -> None:
        """Fill the modules that imports built outside `model`, since no engine will take them."""
        in_model = {id(module) for _, module in walk(model)}
        alive = (ref() for ref in self._made_by_imports)
        for root in roots_of([m for m in alive if m is not None and id(m) not in in_model]):
            handover.fill_the_rest(root)
            unpatch(root)


def load(
    call: Callable[[], Any], options: Mapping[str, Any], in_4_bits: Callable[[], Any] | None = None
) -> Any:
    """Return the result of `call`, with a lazy model if possible.

    The result is a model, or a tuple that starts with one. `options` are the call's keyword
    arguments. `in_4_bits` takes the place of `call` for a model that bitsandbytes quantizes to 4
    bits.
    """
    if is_plain_call():
        return plainly(call)
    if options.get("gguf_file") is not None:
        return _load_whole(call, "gguf_file= is not deferred")
    places = _devices_in(options.get("device_map"))
    if len(places) > 1 or not places.isdisjoint(_SPECIAL_DEVICE_MAPS):
        return _load_whole(call, "device_map= is deferred only if it names one device")
    if (quantization := options.get("quantization_config")) is None:
        home = "cpu" if places <= {"cpu"} else None
        result, obstacle = _try_lazily(call, home, allow_quantized=False)
        quantization = obstacle.quantization
    if quantization is not None:
        result, obstacle = None, _Obstacle(_NOT_BY_SHARD)
        if in_4_bits is not None and bnb.asks_for_4_bits(quantization):
            # Without a device map, the quantizer chooses the device.
            result, obstacle = _try_lazily(in_4_bits, None, allow_quantized=True)
    return _load_whole(call, obstacle.why) if result is None else result


def _try_lazily(
    call: Callable[[], Any], home: str | None, *, allow_quantized: bool
) -> tuple[Any, _Obstacle]:
    """Run `call` in a lazy `InitContext` on the device `home`. Return its result and any obstacle.

    If there is an obstacle, the result is None, and the generators are restored.
    """
    context = _LoadingContext(home)
    began, rewind = time.perf_counter(), _snapshot_generators(with_accelerator=home is None)
    try:
        with context:
            result = call()
            note_built(model_in(result))  # so that `paraminit.load` can see later edits
    except Exception as error:  # if the call itself is at fault, the plain retry raises again
        obstacle = _Obstacle(f"it failed in a lazy block ({type(error).__name__}: {error})")
    else:
        context.leave_globals_plain(model_in(result))
        quantizer = getattr(model_in(result), "hf_quantizer", None)
        if quantizer is None or allow_quantized:
            return _register_result(result, time.perf_counter() - began), _Obstacle()
        obstacle = _Obstacle(_NOT_BY_SHARD, quantizer.quantization_config)
    rewind()
    return None, obstacle


def change(model: nn.Module, call: Callable[[], Any]) -> Any:
    """Run `call`, which edits `model`, and keep any new layers lazy if `model` is lazy on the CPU.

    A model on a GPU, or one that is meant for `zero.Init`, is edited outside an `InitContext`.
    """
    on_host = all(holding.tensor.is_cpu for holding in registered(walk(model)))
    # An adopted model is edited as under `zero.Init`: the library gathers the weights that it
    # needs, and computes with them on the GPU.
    if is_plain_call() or not (on_host and laziness.is_lazy(model)) or emulation.is_adopted(model):
        return call()
    with handover.timed(model), InitContext("cpu", lazy=True):
        return call()


def fill_all() -> None:
    """Fill every model that `load` left lazy, because paraminit has been turned off."""
    if tape.is_recording():
        return
    for model in list(_loaded_lazily):
        emulation.keep_off_the_gpu(model)
        handover.fill_whole(model, "paraminit was turned off")


def is_plain_call() -> bool:
    """Return whether a loading call must run as it would without paraminit.

    That is so inside `plainly`, and if the script has chosen another way to build, such as the meta
    device or `zero.Init`.
    """
    return bool(
        getattr(_this_thread, "is_plain", False)
        or torch.get_default_device().type != "cpu"
        or targets.has_dispatch_mode()
        or getattr(sys.modules.get(zero.INIT_HOME), zero.INIT_DEPTH, 0)
    )


def plainly(call: Callable[[], Any]) -> Any:
    """Run `call` as it would run without paraminit, with no lazy model."""
    with _plain_calls():
        return call()


def model_in(result: Any) -> nn.Module:
    """Return the model in a loading call's result, which may be a tuple with loading info."""
    return result[0] if isinstance(result, tuple) else result


@contextlib.contextmanager
def _plain_calls() -> Iterator[None]:
    """Keep nested loading calls, which build the parts of a model, from being lazy."""
    outer, _this_thread.is_plain = getattr(_this_thread, "is_plain", False), True
    try:
        yield
    finally:
        _this_thread.is_plain = outer


def _devices_in(device_map: Any) -> set[str]:
    if device_map is None:
        return set()
    return set(map(str, device_map.values() if isinstance(device_map, Mapping) else [device_map]))


def _snapshot_generators(*, with_accelerator: bool) -> Callable[[], object]:
    """Return a function that restores the default generators' present states, for a retry."""
    generators = [torch.default_generator]
    if with_accelerator and (kind := devices.accelerator()):
        torch.get_device_module(kind).init()
        generators += torch_device.generators(kind)
    states = [(generator, generator.get_state()) for generator in generators]
    return lambda: [generator.set_state(state) for generator, state in states]


def _register_result(result: Any, seconds: float) -> Any:
    """Set up a lazily loaded model to be filled at its first use, and return `result`."""
    model = model_in(result)
    if not any(map(laziness.is_lazy, model.parameters())):  # as under `init_empty_weights`
        handover.fill_here([model])
        return result
    _loaded_lazily.add(model)
    EnableState.has_acted = True
    for holding in registered(walk(model)):
        if tape.is_pending(holding.tensor):
            tape.source_of(holding.tensor).tape.fills_on_use = True
    handover.cost_of(model).seconds += seconds
    if not EnableState.is_enabled:  # an import inside the call has turned paraminit off
        fill_all()
    return result


def _load_whole(call: Callable[[], Any], obstacle: str) -> Any:
    """Run `call` without deferring, and log the `obstacle` that made this necessary."""
    result = plainly(call)
    handover.tell_whole(model_in(result), f"was loaded as usual, because {obstacle}")
    return result


def _fill_at_first_use(module: nn.Module, inputs: list[torch.Tensor]) -> None:
    """Fill the loaded model that contains `module`, because `module` is about to run on `inputs`.

    The forward pre-hook that guards a lazy module calls this, through `laziness.AT_FIRST_USE`.
    """
    owners = (model for model in list(_loaded_lazily) if any(module is m for m in model.modules()))
    owner = next(owners, None)
    model = module if owner is None else owner
    if zero.is_in_engine(module):  # the engine started after `disable()`
        emulation.forget(model)
    parameters = list(module.parameters())
    if any(parameter in noted_values.notes for parameter in model.parameters()):
        with handover.one_thread_fills:
            early_forward.prepare_to_run(module, model, inputs)
    elif any(map(zero.has_partition, parameters)) and not any(map(laziness.is_lazy, parameters)):
        emulation.fill_beside_partitions(module)
    elif owner is not None or EnableState.is_enabled:
        handover.fill_whole(model, "it ran before a trainer took it")


laziness.AT_FIRST_USE.append(_fill_at_first_use)
