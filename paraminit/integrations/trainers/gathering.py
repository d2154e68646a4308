"""Where an engine would gather a state dict for a save, give rank 0 placeholders instead.

This happens only inside `served`, around stock code that gathers once, and after that calls no
collective. `saving/serving.py` says how the values then reach rank 0.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit._compat import saving_targets
from paraminit.integrations.trainers import writers
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.modules.holdings import walk
from paraminit.saving import fsdp1_optimizer, state_dicts
from paraminit.saving.serving import Service
from paraminit.saving.state_dicts import DECLINED

_this_thread = threading.local()


@contextlib.contextmanager
def served(model: nn.Module) -> Iterator[None]:
    """Entering it communicates nothing, so a call that would not gather stays each rank's own."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        yield
        return
    service = _this_thread.service = Service()
    try:
        with writers.streamed(threads=1), contextlib.ExitStack() as undo:
            if _is_fsdp1(model) and "state_dict" not in vars(model):
                _set_state_dict(model, functools.partial(_fsdp1_state_dict, model, undo), undo)
            yield
        service.finish()
    except BaseException as error:
        service.fail(error)
        raise
    finally:
        _this_thread.service = None


def _take_service() -> Service | None:
    """A block has one, for its first gather."""
    service, _this_thread.service = getattr(_this_thread, "service", None), None
    return service


@around(saving_targets.GATHER_DTENSORS, optional=True)
def _gather_dtensors(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the shards where they are during a trainer's save."""
    call = named(stock, *args, **kwargs)
    given, service = call.arguments, _take_service()
    if service and given["cpu_offload"] and given["ranks_only"] == (0,) and not given.get("pg"):
        if (state := state_dicts.of_dtensors(service, given["state_dict"])) is not DECLINED:
            given["state_dict"] = state
    return stock(*call.args, **call.kwargs)


@around(saving_targets.GATHER_ZERO3, optional=True)
def _gather_zero3(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the partitions where they are during a trainer's save."""
    given, state = named(stock, *args, **kwargs).arguments, DECLINED
    if service := _take_service():
        state = state_dicts.of_zero3(service, given["self"], given["exclude_frozen_parameters"])
    return stock(*args, **kwargs) if state is DECLINED else state


@around(saving_targets.GATHER_FSDP1_OPTIMIZER, optional=True)
def _gather_fsdp1_optimizer(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the moments where they are during a trainer's save."""
    given, state = named(stock, *args, **kwargs).arguments, DECLINED
    root, service = given["model"], _take_service()
    if service and given["optim_state_dict"] is None and given["group"] is None:
        if _goes_to_rank_0(root, "optim_state_dict_config"):
            state = fsdp1_optimizer.state_dict_of(service, root, given["optim"], stock)
    return stock(*args, **kwargs) if state is DECLINED else state


def _set_state_dict(module: nn.Module, method: Stock, undo: contextlib.ExitStack) -> None:
    vars(module)["state_dict"] = method
    undo.callback(vars(module).pop, "state_dict", None)


def _fsdp1_state_dict(
    root: nn.Module, undo: contextlib.ExitStack, *args: Any, **kwargs: Any
) -> Any:
    del vars(root)["state_dict"]
    service, state = _take_service(), DECLINED
    if service and not args and not kwargs and _goes_to_rank_0(root, "state_dict_config"):
        state = state_dicts.of_fsdp1(service, root)
    if state is DECLINED:
        return root.state_dict(*args, **kwargs)
    # PEFT asks each of its `modules_to_save` for a state dict again, which would gather that unit.
    entries = dict(state)
    for name, module in walk(root):
        if _is_fsdp1(module):
            own = saving_targets.fsdp1_key(f"{name}." if name else "")
            _set_state_dict(module, functools.partial(_part_of, entries, own), undo)
    return state


def _part_of(
    entries: dict[str, Any], own: str, destination: Any = None, prefix: str = "", **_: Any
) -> Any:
    """What `state_dict` gives for the module whose keys in `entries` begin with `own`."""
    destination = OrderedDict() if destination is None else destination
    for key, value in entries.items():
        if key.startswith(own):
            destination[prefix + key.removeprefix(own)] = value
    return destination


def _is_fsdp1(module: nn.Module) -> bool:
    return engines.named("fsdp1").is_wrapper(module)


def _goes_to_rank_0(root: Any, which: str) -> bool:
    if not _is_fsdp1(root):
        return False
    settings = root.get_state_dict_type(root)
    config = getattr(settings, which)
    is_full = settings.state_dict_type.name == "FULL_STATE_DICT"
    return is_full and config.rank0_only and config.offload_to_cpu
