"""Where an engine would gather a state dict for a save, give rank 0 placeholders instead.

This happens only inside a `with served(model):` block. The stock code in the block must gather
once, and call no collective after that. `saving/serving.py` says how the values then reach rank 0.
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
    """Replace the first gather of a state dict in the `with` block by placeholders.

    The other ranks then *serve* their shards to rank 0 while rank 0 writes. Entering the block
    communicates nothing, so one rank can still make a call alone if the call does not gather.
    """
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
    """Return the `Service` of the enclosing `served` block for its first gather, and then None."""
    service, _this_thread.service = getattr(_this_thread, "service", None), None
    return service


@around(saving_targets.GATHER_DTENSORS, optional=True)
def _gather_dtensors(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the shards where they are during a trainer's save."""
    call = named(stock, *args, **kwargs)
    arguments, service = call.arguments, _take_service()
    if (
        service
        and arguments["cpu_offload"]
        and arguments["ranks_only"] == (0,)
        and not arguments.get("pg")
    ):
        if (state := state_dicts.of_dtensors(service, arguments["state_dict"])) is not DECLINED:
            arguments["state_dict"] = state
    return stock(*call.args, **call.kwargs)


@around(saving_targets.GATHER_ZERO3, optional=True)
def _gather_zero3(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the partitions where they are during a trainer's save."""
    arguments, state = named(stock, *args, **kwargs).arguments, DECLINED
    if service := _take_service():
        state = state_dicts.of_zero3(
            service, arguments["self"], arguments["exclude_frozen_parameters"]
        )
    return stock(*args, **kwargs) if state is DECLINED else state


@around(saving_targets.GATHER_FSDP1_OPTIMIZER, optional=True)
def _gather_fsdp1_optimizer(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves the moments where they are during a trainer's save."""
    arguments, state = named(stock, *args, **kwargs).arguments, DECLINED
    root, service = arguments["model"], _take_service()
    if service and arguments["optim_state_dict"] is None and arguments["group"] is None:
        if _goes_to_rank_0(root, "optim_state_dict_config"):
            state = fsdp1_optimizer.state_dict_of(service, root, arguments["optim"], stock)
    return stock(*args, **kwargs) if state is DECLINED else state


def _set_state_dict(module: nn.Module, method: Stock, undo: contextlib.ExitStack) -> None:
    """Override `module.state_dict` with `method` until `undo` is closed."""
    vars(module)["state_dict"] = method
    undo.callback(vars(module).pop, "state_dict", None)


def _fsdp1_state_dict(
    root: nn.Module, undo: contextlib.ExitStack, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for one call of `root.state_dict`, and return placeholders where possible."""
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
            key_prefix = saving_targets.fsdp1_key(f"{name}." if name else "")
            _set_state_dict(module, functools.partial(_part_of, entries, key_prefix), undo)
    return state


def _part_of(
    entries: dict[str, Any], key_prefix: str, destination: Any = None, prefix: str = "", **_: Any
) -> Any:
    """Act as `state_dict` for the module whose keys in `entries` begin with `key_prefix`."""
    destination = OrderedDict() if destination is None else destination
    for key, value in entries.items():
        if key.startswith(key_prefix):
            destination[prefix + key.removeprefix(key_prefix)] = value
    return destination


def _is_fsdp1(module: nn.Module) -> bool:
    return engines.named("fsdp1").is_wrapper(module)


def _goes_to_rank_0(root: Any, config_name: str) -> bool:
    """Return whether `root` is an FSDP1 wrapper that gathers a full state dict to rank 0's CPU."""
    if not _is_fsdp1(root):
        return False
    settings = root.get_state_dict_type(root)
    config = getattr(settings, config_name)
    is_full = settings.state_dict_type.name == "FULL_STATE_DICT"
    return is_full and config.rank0_only and config.offload_to_cpu
