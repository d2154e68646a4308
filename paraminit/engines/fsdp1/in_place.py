"""Let the caller's own `FullyShardedDataParallel(...)` call take a lazy model.

Unlike `shard_fsdp1`, this keeps the parameter objects, which an optimizer may hold already.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from paraminit._compat.torch_module import parameters_of
from paraminit.engines.fsdp1 import wrapping
from paraminit.engines.interface import Filler
from paraminit.managed.laziness import guard
from paraminit.managed.parameter import ManagedParameter
from paraminit.managed.targets import find_targets
from paraminit.modules.holdings import TensorKind, holder_of
from paraminit.ranks import devices


def flatten_in_place(
    wrapper: Any,
    model: nn.Module,
    options: dict[str, Any],
    construct: Callable[[], None],
    fill: Callable[[nn.Module, Callable[[Filler], None]], None],
) -> None:
    """`construct` initialises `wrapper` around `model`, with `options`."""
    ignored = wrapping.ignored_in(options)
    parameters = [t for t in find_targets([model]) if t.kind is TensorKind.PARAMETER]
    parameters = [t for t in parameters if id(t.tensor) not in ignored]
    lazy = [target for target in parameters if target.is_pending]
    values = {target.name: target.tensor.detach() for target in lazy}
    names = {(held.module, held.key): target.name for target in lazy for held in target.holdings}
    device = parameters[0].tensor.device if parameters else None
    real_bytes = sum(target.tensor.nbytes for target in parameters if not target.is_pending)
    del parameters  # FSDP1 moves the real ones unit by unit, and counts on each being freed
    if options["device_id"] is not None:
        gpu = devices.use_device(options["device_id"])
        # Stand-ins on the GPU hold memory while any unit is flattened, also a unit of real
        # parameters. If those are many, FSDP1 is left to move the stand-ins unit by unit too.
        if real_bytes <= max((target.tensor.nbytes for target in lazy), default=0):
            device = gpu

    def cut(filler: Filler) -> None:
        targets = {target.name: target for target in filler.targets}
        by_place = {place: targets[name] for place, name in names.items()}
        wrapping.fill_flat_shards(wrapper, filler, by_place)

    try:
        if lazy and device is not None:
            stand_ins = wrapping.stand_ins_for([target.tensor for target in lazy], device)
            for target, stand_in in zip(lazy, stand_ins, strict=True):
                target.tensor.data = stand_in.data
            del stand_ins, stand_in
        fill(model, lambda filler: filler.fill_the_rest(None))
        construct()
        fill(holder_of(values), cut)
    except BaseException:  # the stand-ins hold noise, which nothing may train on
        for target in lazy:
            parameter = ManagedParameter(values[target.name], target.tensor.requires_grad)
            for held in target.holdings:
                vars(held.module).pop(held.key, None)
                parameters_of(held.module)[held.key] = parameter
                guard(held.module)
        raise
