"""torch's own engines under `enable()`. Every trainer ends up calling one of them, or DeepSpeed."""

import threading
from typing import Any

from torch import nn

from paraminit._compat import targets
from paraminit.engines.fsdp1 import wrapping
from paraminit.engines.fsdp1.in_place import flatten_in_place
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.managed.laziness import is_lazy
from paraminit.ranks import devices
from paraminit.ranks.dtensor import is_dtensor

_this_thread = threading.local()


@around(targets.FSDP2_SHARD_UNIT)
def _fill_fsdp2_unit(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Fills each unit of `fully_shard` as soon as it is sharded."""
    given = named(stock, *args, **kwargs).arguments
    # Tensor parallelism scatters one rank's values, whereas FSDP2 cuts each rank's own.
    is_scattered = any(is_dtensor(p) and is_lazy(p) for p in given["params"])
    result = stock(*args, **kwargs)
    if any(map(is_lazy, given["modules"])):
        handover.fill_here(given["modules"], alone=not is_scattered)
    return result


@around(targets.FSDP1)
def _fill_fsdp1(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills this rank's flat shards, and skips `sync_module_states`."""
    if getattr(_this_thread, "is_wrapping", False):  # a unit that the wrapping policy chose
        return stock(*args, **kwargs)
    call = named(stock, *args, **kwargs)
    options = call.arguments
    if not handover.world():
        return stock(*args, **kwargs)  # which raises
    model, groups = options["module"], wrapping.groups_in(options)
    for name in ("ignored_modules", "ignored_states"):
        options[name] = options[name] and list(options[name])  # it may be a generator
    if options["sync_module_states"]:
        # The broadcast leaves out what is ignored, and the units that are wrapped already.
        is_partial = wrapping.ignored_in(options) or any(map(wrapping.is_wrapper, model.modules()))
        given = options["device_id"]
        with devices.current(None if given is None else devices.resolve_device(given)):
            follows = not is_partial and handover.follow_first_rank(model, groups)
        if follows:
            options["sync_module_states"] = False
        else:
            handover.fill_whole(model, "FSDP1 has to broadcast it")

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
        construct()
    handover.announce(options["self"], groups)


@around(targets.DDP)
def _fill_for_ddp(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills the model, and skips the broadcast."""
    call = named(stock, *args, **kwargs)
    options = call.arguments
    model, group, mesh = options["module"], options["process_group"], options.get("device_mesh")
    groups = [mesh.get_group()] if mesh is not None else [group] if group else handover.world()
    can_follow = options["init_sync"] and not targets.ddp_skips_tensors(model)
    if can_follow and handover.follow_first_rank(model, groups):
        options["init_sync"] = False
    handover.fill_the_rest(model)
    stock(*call.args, **call.kwargs)
    handover.announce(model, groups)


@around(targets.DATA_PARALLEL)
def _fill_for_data_parallel(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills the model."""
    model = named(stock, *args, **kwargs).arguments["module"]
    handover.fill_whole(model, "DataParallel took it", is_expected=True)
    stock(*args, **kwargs)
