"""The wrappers that fill a lazy model when FSDP2, FSDP1, DDP or `DataParallel` takes it.

Every trainer ends up calling one of these engines, or DeepSpeed.
"""

import threading
import weakref
from typing import Any

from torch import nn

from paraminit._compat import bnb, targets, torch_dist
from paraminit.engines.fsdp1 import wrapping
from paraminit.engines.fsdp1.in_place import flatten_in_place
from paraminit.engines.interface import Groups
from paraminit.fill import scales
from paraminit.fill.broadcast import Broadcast
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.introspection import is_instance
from paraminit.managed.laziness import is_lazy
from paraminit.managed.targets import Target, find_targets, meshes_of
from paraminit.modules.holdings import TensorKind
from paraminit.ranks import devices
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import groups_of

_this_thread = threading.local()
# For a model that DDP is wrapping, the names of the tensors that are proved equal on all ranks.
_proved_equal: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


@around(targets.FSDP2_SHARD_UNIT)
def _fill_fsdp2_unit(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Fills each unit of `fully_shard` as soon as it is sharded."""
    arguments = named(stock, *args, **kwargs).arguments
    # Tensor parallelism scatters one rank's values, so the ranks have to agree on them. FSDP2 cuts
    # each shard from the rank's own values.
    is_scattered = any(is_dtensor(p) and is_lazy(p) for p in arguments["params"])
    result = stock(*args, **kwargs)
    handover.note_engine(arguments["modules"], is_sharding=True)
    if any(map(is_lazy, arguments["modules"])) or handover.is_recorded(arguments["modules"]):
        handover.fill_here(arguments["modules"], alone=not is_scattered)
    _exchange_scales(arguments["modules"], arguments["params"])
    return result


def _exchange_scales(modules: list[nn.Module], replaced: list[nn.Parameter]) -> None:
    """Exchange the scales of the 4-bit layers in one FSDP2 unit. All its ranks must call it.

    `replaced` are the parameters that the unit has sharded. The layers of inner units are done
    already.
    """
    states = {id(bnb.state_of_weight(p)) for p in replaced if bnb.is_4_bit(p)}
    if not states:
        return
    inner = (layer for module in modules for layer in module.modules())
    layers = [layer for layer in inner if bnb.state_of(layer) and id(bnb.state_of(layer)) in states]
    if layers:
        meshes = meshes_of(find_targets(layers[:1]))
        with handover.timed(modules[0]):
            scales.exchange_and_fill(layers, [g for mesh in meshes for g in groups_of(mesh)])


@around(targets.FSDP1)
def _fill_fsdp1(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills this rank's flat shards, and skips `sync_module_states`."""
    if getattr(_this_thread, "is_wrapping", False):  # a unit that the wrapping policy chose
        return stock(*args, **kwargs)
    call = named(stock, *args, **kwargs)
    options = call.arguments
    if not handover.world():
        return stock(*args, **kwargs)  # without a process group, FSDP1 raises its own error
    model, groups = options["module"], wrapping.groups_in(options)
    for name in ("ignored_modules", "ignored_states"):
        options[name] = options[name] and list(options[name])  # it may be a generator
    broadcast = _instead_of_sync(model, options, groups) if options["sync_module_states"] else None
    if broadcast:
        options["sync_module_states"] = False
    handover.note_engine([model], is_sharding=True)

    def construct() -> None:
        _this_thread.is_wrapping = True
        try:
            stock(*call.args, **call.kwargs)
        finally:
            _this_thread.is_wrapping = False

    def fill(root: nn.Module, stage: Any) -> None:
        handover.fill_here([root], stage, charge=model)

    if is_lazy(model):
        flatten_in_place(options["self"], model, options, construct, fill)
    else:
        handover.fill_the_rest(model)
        construct()
    if broadcast:
        broadcast.finish(options["self"])
        for buffer in model.buffers():
            targets.mark_as_sent_by_fsdp1(buffer)
    handover.announce(options["self"], groups)


def _instead_of_sync(model: nn.Module, options: dict[str, Any], groups: Groups) -> Broadcast | None:
    """Return the `Broadcast` that replaces `sync_module_states`. All ranks must call it.

    If FSDP1 has to broadcast after all, fill the model whole and return None.
    """
    ignored = wrapping.ignored_in(options)

    def is_sent(target: Target) -> bool:
        if target.kind is TensorKind.PARAMETER:
            return id(target.tensor) not in ignored and not torch_dist.is_flattened(target.tensor)
        return target.kind is TensorKind.BUFFER and not targets.fsdp1_has_sent(target.tensor)

    # A `CustomPolicy` may give each unit other ranks, or other options.
    if not is_instance(options["auto_wrap_policy"], "torch.distributed.fsdp.wrap", "CustomPolicy"):
        device_id = options["device_id"]
        with devices.current(None if device_id is None else devices.resolve_device(device_id)):
            broadcast = Broadcast(list(filter(is_sent, find_targets([model]))), groups)
        if broadcast.is_possible and broadcast.has_lazy:
            broadcast.keep_values()
            return broadcast
    handover.fill_whole(model, "FSDP1 has to broadcast it")
    return None


@around(targets.DDP)
def _fill_for_ddp(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills the model."""
    options = named(stock, *args, **kwargs).arguments
    model, group, mesh = options["module"], options["process_group"], options.get("device_mesh")
    groups: Groups
    if mesh is not None:
        groups = [mesh.get_group()]
    elif group:
        groups = [group]
    else:
        groups = handover.world()
    if options["init_sync"]:
        registered = [
            target for target in find_targets([model]) if target.kind is not TensorKind.ATTRIBUTE
        ]
        names = {target.name for target in registered}
        broadcast = Broadcast(registered, groups, fixed=names)
        _proved_equal[model] = names.difference(target.name for target in broadcast.unproved)
    handover.note_engine([model], is_sharding=False)
    handover.fill_the_rest(model)
    try:
        stock(*args, **kwargs)
    finally:
        _proved_equal.pop(model, None)
    handover.announce(model, groups)


@around(targets.DDP_BROADCAST)
def _send_the_unproved(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Leaves the tensors that are proved equal out of DDP's first broadcast."""
    call = named(stock, *args, **kwargs)
    if proved := _proved_equal.pop(call.arguments["module"], None):
        ignored = call.arguments["params_and_buffers_to_ignore"]
        call.arguments["params_and_buffers_to_ignore"] = {*ignored, *proved}
    stock(*call.args, **call.kwargs)


@around(targets.DATA_PARALLEL)
def _fill_for_data_parallel(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills the model."""
    model = named(stock, *args, **kwargs).arguments["module"]
    handover.fill_whole(model, "DataParallel took it")
    stock(*args, **kwargs)
