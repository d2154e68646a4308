"""The steps of `DeepSpeedEngine.__init__` that cut a model, broadcast it and partition it.

To *cut* a layer is to keep only this rank's shard of it, for tensor or expert parallelism.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from paraminit._compat.targets import PatchPoint
from paraminit._compat.zero import INIT_HOME, internals, moved

_ENGINE = "deepspeed.runtime.engine"
START = PatchPoint(_ENGINE, "DeepSpeedEngine.__init__", ("model", "config", "mpu"))
# These two methods replace layers by layers with only this rank's shard. Neither communicates.
CUT_LAYERS = PatchPoint(_ENGINE, "DeepSpeedEngine._apply_autotp_partitioning")
CUT_EXPERTS = PatchPoint("deepspeed.module_inject.auto_ep", "AutoEP.replace_moe_layers")
# This method copies a shard to the GPU, and empties its argument. Its callers assign the result to
# the parameter.
MOVE_CUT = PatchPoint("deepspeed.module_inject.layers", "TensorParallel_Layer.move", ("tensor",))
BROADCAST = PatchPoint(_ENGINE, "DeepSpeedEngine._broadcast_model")
PARTITION = PatchPoint(INIT_HOME, "Init._convert_to_zero_parameters", ("param_list",))
GATHER = PatchPoint(
    INIT_HOME, "GatheredParameters.__init__", ("params", "modifier_rank", "fwd_module", "enabled")
)
ENTER_GATHERING = PatchPoint(INIT_HOME, "GatheredParameters.__enter__")
EXIT_GATHERING = PatchPoint(INIT_HOME, "GatheredParameters.__exit__")
TP_MODEL_INIT = "deepspeed.runtime.tensor_parallel.init_utils", "_TP_MODEL_INIT_ARGS"


def find(target: PatchPoint) -> tuple[type, str, Callable[..., Any]]:
    """Return the class that has the target method, the method's name, and the method."""
    internals()
    class_name, name = target.name.split(".")
    try:
        owner = getattr(importlib.import_module(target.module), class_name)
        method = vars(owner)[name]
    except (ImportError, AttributeError, KeyError):
        raise moved(str(target)) from None
    parameters = inspect.signature(method).parameters
    if missing := [wanted for wanted in target.parameters if wanted not in parameters]:
        raise moved(f"{target}({missing[0]}=)")
    return owner, name, method


def tp_model_init_size() -> int:
    """Return the degree that `deepspeed.tp_model_init` has set for all later engines, or 1."""
    home, name = TP_MODEL_INIT
    arguments = getattr(sys.modules.get(home), name, None)
    return arguments["tp_size"] if arguments else 1


def group_of(init: Any) -> dist.ProcessGroup:
    return init.ds_process_group


def partition_group(init: Any, parameter: torch.Tensor) -> dist.ProcessGroup:
    """Return the ranks among which a `zero.Init` would partition `parameter`."""
    return vars(parameter).get("ds_zero_partition_process_group", group_of(init))


def was_made_in_zero_init(parameter: torch.Tensor) -> bool:
    """Return whether `parameter` was made under `zero.Init`, and so is cast when partitioned."""
    return "_ds_zero_init_dtype" in vars(parameter)


def broadcast(parameter: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Broadcast the first rank's parameter in place, as the engine does.

    All ranks of `group` must call it.
    """
    from deepspeed import comm
    from deepspeed.runtime.utils import view_as_uint8

    comm.broadcast(view_as_uint8(parameter.data), dist.get_global_rank(group, 0), group=group)
