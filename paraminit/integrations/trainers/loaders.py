"""Run a library's loading call in a lazy block, and fill a model that is used before sharding."""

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
from paraminit.integrations.trainers.zero3 import early_forward, emulation
from paraminit.managed import laziness
from paraminit.managed.notes import note_built
from paraminit.managed.record import unpatch
from paraminit.modules.holdings import registered, roots_of, walk
from paraminit.ranks import devices

_NOT_BY_SHARD = "this kind of quantization needs whole weights, which every rank has read"
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential", "disk", "meta")

_made: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_this_thread = threading.local()


class _Obstacle(NamedTuple):
    why: str = ""
    quantization: Any = None
    """The config of a checkpoint that has turned out to be quantized."""


class _Loading(InitContext):
    """The block of a loading call. It imports the model's code, whose globals may be modules."""

    def __init__(self, device: str | None) -> None:
        super().__init__(device, lazy=True)
        self._imports = frames.imports_under_way()
        self._made_by_imports: list[weakref.ref[nn.Module]] = []

    def post_init(self, module: nn.Module) -> None:
        if frames.imports_under_way() > self._imports:
            self._made_by_imports.append(weakref.ref(module))

    def leave_globals_plain(self, model: nn.Module) -> None:
        """No engine will take those that are not in `model`."""
        own = {id(module) for _, module in walk(model)}
        alive = (ref() for ref in self._made_by_imports)
        for root in roots_of([each for each in alive if each is not None and id(each) not in own]):
            handover.fill_the_rest(root)
            unpatch(root)


def load(
    call: Callable[[], Any], options: Mapping[str, Any], in_4_bits: Callable[[], Any] | None = None
) -> Any:
    """What `call` returns, which is a model or starts with one. It is lazy if it can be.

    `in_4_bits` takes the place of `call` for a model that bitsandbytes quantizes to 4 bits.
    """
    if is_plain_call():
        return plainly(call)
    if options.get("gguf_file") is not None:
        return _whole(call, "gguf_file= is not deferred")
    places = _places_in(options.get("device_map"))
    if len(places) > 1 or not places.isdisjoint(_SPREADS):
        return _whole(call, "device_map= is deferred only if it names one device")
    if (quantization := options.get("quantization_config")) is None:
        home = "cpu" if places <= {"cpu"} else None
        result, obstacle = _try_lazily(call, home, allow_quantized=False)
        quantization = obstacle.quantization
    if quantization is not None:
        result, obstacle = None, _Obstacle(_NOT_BY_SHARD)
        if in_4_bits is not None and bnb.asks_for_4_bits(quantization):
            # Without a device map, the quantizer chooses the device.
            result, obstacle = _try_lazily(in_4_bits, None, allow_quantized=True)
    return _whole(call, obstacle.why) if result is None else result


def _try_lazily(
    call: Callable[[], Any], home: str | None, *, allow_quantized: bool
) -> tuple[Any, _Obstacle]:
    """The result is None if there is an obstacle. Then the generators are as they were."""
    block = _Loading(home)
    began, rewind = time.perf_counter(), _generators_now(with_accelerator=home is None)
    try:
        with block:
            note_built(model_in(result := call()))  # so that `load` can see later edits
    except Exception as error:  # if the call is at fault, it raises again in its own words
        obstacle = _Obstacle(f"it failed in a lazy block ({type(error).__name__}: {error})")
    else:
        block.leave_globals_plain(model_in(result))
        quantizer = getattr(model_in(result), "hf_quantizer", None)
        if quantizer is None or allow_quantized:
            return _keep(result, time.perf_counter() - began), _Obstacle()
        obstacle = _Obstacle(_NOT_BY_SHARD, quantizer.quantization_config)
    rewind()
    return None, obstacle


def change(model: nn.Module, call: Callable[[], Any]) -> Any:
    """Record what `call` does to a lazy model, and the layers that it adds."""
    on_host = all(held.tensor.is_cpu for held in registered(walk(model)))
    # Under ZeRO-3, libraries gather what they need, and compute with it on the GPU.
    if is_plain_call() or not (on_host and laziness.is_lazy(model)) or emulation.is_adopted(model):
        return call()
    with handover.timed(model), InitContext("cpu", lazy=True):
        return call()


def fill_all() -> None:
    for model in () if tape.is_recording() else list(_made):
        emulation.keep_off_the_gpu(model)
        handover.fill_whole(model, "paraminit was turned off")


def is_plain_call() -> bool:
    """Whether the script has chosen another way to build, such as the meta device or zero.Init."""
    return bool(
        getattr(_this_thread, "is_plain", False)
        or torch.get_default_device().type != "cpu"
        or targets.has_dispatch_mode()
        or getattr(sys.modules.get(zero.INIT_HOME), zero.INIT_DEPTH, 0)
    )


def plainly(call: Callable[[], Any]) -> Any:
    with _plain_calls():
        return call()


def model_in(result: Any) -> nn.Module:
    return result[0] if isinstance(result, tuple) else result


@contextlib.contextmanager
def _plain_calls() -> Iterator[None]:
    """The parts of a model are built by calls of their own, which must not be lazy either."""
    outer, _this_thread.is_plain = getattr(_this_thread, "is_plain", False), True
    try:
        yield
    finally:
        _this_thread.is_plain = outer


def _places_in(device_map: Any) -> set[str]:
    if device_map is None:
        return set()
    return set(map(str, device_map.values() if isinstance(device_map, Mapping) else [device_map]))


def _generators_now(*, with_accelerator: bool) -> Callable[[], object]:
    """A function that puts the default generators back, for a second try."""
    generators = [torch.default_generator]
    if with_accelerator and (kind := devices.accelerator()):
        torch.get_device_module(kind).init()
        generators += torch_device.generators(kind)
    states = [(generator, generator.get_state()) for generator in generators]
    return lambda: [generator.set_state(state) for generator, state in states]


def _keep(result: Any, seconds: float) -> Any:
    model = model_in(result)
    if not any(map(laziness.is_lazy, model.parameters())):  # as under `init_empty_weights`
        handover.fill_here([model])
        return result
    _made.add(model)
    EnableState.has_acted = True
    for held in registered(walk(model)):
        if tape.is_pending(held.tensor):
            tape.recording(held.tensor).tape.fills_on_use = True
    handover.cost_of(model).seconds += seconds
    if not EnableState.is_enabled:  # by an import inside the call
        fill_all()
    return result


def _whole(call: Callable[[], Any], obstacle: str) -> Any:
    result = plainly(call)
    handover.tell_whole(model_in(result), f"was loaded as usual, because {obstacle}")
    return result


def _fill_at_first_use(module: nn.Module, inputs: list[torch.Tensor]) -> None:
    owners = (model for model in list(_made) if any(module is each for each in model.modules()))
    owner = next(owners, None)
    model = module if owner is None else owner
    if zero.is_in_engine(module):  # one that started after `disable()`
        emulation.forget(model)
    parameters = list(module.parameters())
    if any(each in emulation.notes for each in model.parameters()):
        with handover.one_thread_fills:
            early_forward.prepare_to_run(module, model, inputs)
    elif any(map(zero.has_partition, parameters)) and not any(map(laziness.is_lazy, parameters)):
        emulation.fill_beside_partitions(module)
    elif owner is not None or EnableState.is_enabled:
        handover.fill_whole(model, "it ran before a trainer took it")


laziness.AT_FIRST_USE.append(_fill_at_first_use)
