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
    """Wrap a lazy `model` in FSDP1 and fill its flat shards. All ranks must call it.

    `construct` initializes `wrapper` around `model`, with `options`. Before it runs, each lazy
    parameter's data is swapped for a stand-in. Afterwards the recorded values are written into this
    rank's flat shards. If anything fails, those parameters are made lazy again.
    """
    ignored = wrapping.ignored_in(options)
    parameters = [t for t in find_targets([model]) if t.kind is TensorKind.PARAMETER]
    parameters = [t for t in parameters if id(t.tensor) not in ignored]
    lazy = [target for target in parameters if target.is_pending]
    values = {target.name: target.tensor.detach() for target in lazy}
    names = {
        (holding.module, holding.key): target.name for target in lazy for holding in target.holdings
    }
    device = parameters[0].tensor.device if parameters else None
    real_bytes = sum(target.tensor.nbytes for target in parameters if not target.is_pending)
    # FSDP1 moves real parameters unit by unit, and relies on each being freed.
    del parameters
    if options["device_id"] is not None:
        gpu = devices.use_device(options["device_id"])
        # Stand-ins on the GPU take memory while any unit is flattened, even a unit of real
        # parameters. So if the real parameters are large, let FSDP1 move the stand-ins unit by unit
        # too.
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
    except BaseException:
        # The stand-ins contain noise, so make the parameters lazy again before anything trains.
        for target in lazy:
            parameter = ManagedParameter(values[target.name], target.tensor.requires_grad)
            for holding in target.holdings:
                vars(holding.module).pop(holding.key, None)
                parameters_of(holding.module)[holding.key] = parameter
                guard(holding.module)
        raise
