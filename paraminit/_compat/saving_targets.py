"""The functions that `enable()` wraps for saving, and the private state that saving reads.

The wrappers save without gathering, and skip unfinished checkpoint folders.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import bnb
from paraminit._compat.targets import PatchPoint
from paraminit._compat.torch_module import STATE_DICT_HOOK_TABLES

_TRAINER, _UTILITIES = "transformers.trainer", "transformers.trainer_utils"
TRAINER_SAVE_MODEL = PatchPoint(_TRAINER, "Trainer.save_model", ("output_dir", "_internal_call"))
TRAINER_CHECKPOINT = PatchPoint(_TRAINER, "Trainer._save_checkpoint", ("trial",))
TRAINER_STATE = PatchPoint(
    "transformers.trainer_callback", "TrainerState.save_to_json", ("json_path",)
)
LAST_CHECKPOINT = PatchPoint(_UTILITIES, "get_last_checkpoint", ("folder",))
SORT_CHECKPOINTS = PatchPoint(_UTILITIES, "sort_checkpoints")

_ACCELERATOR, _FSDP_UTILITIES = "accelerate.accelerator", "accelerate.utils.fsdp_utils"
SAVE_MODEL = PatchPoint(_ACCELERATOR, "Accelerator.save_model", ("model", "save_directory"))
SAVE_STATE = PatchPoint(_ACCELERATOR, "Accelerator.save_state", ("output_dir",))
SAVE_FSDP_MODEL = PatchPoint(_FSDP_UTILITIES, "save_fsdp_model", ("fsdp_plugin", "model"))
SAVE_FSDP_OPTIMIZER = PatchPoint(_FSDP_UTILITIES, "save_fsdp_optimizer", ("fsdp_plugin", "model"))

GATHER_DTENSORS = PatchPoint(
    "torch.distributed.checkpoint.state_dict",
    "_gather_state_dict",
    ("state_dict", "cpu_offload", "ranks_only"),
)
GATHER_FSDP1_OPTIMIZER = PatchPoint(
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "FullyShardedDataParallel.optim_state_dict",
    ("model", "optim", "optim_state_dict", "group"),
)
GATHER_ZERO3 = PatchPoint(
    "deepspeed.runtime.engine",
    "DeepSpeedEngine._zero3_consolidated_16bit_state_dict",
    ("exclude_frozen_parameters",),
)
SAVE_SAFETENSORS = PatchPoint("safetensors.torch", "save_file", ("tensors", "filename", "metadata"))

_STATE_DICT_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
# The state-dict hooks of these packages gather the parameters, and take the wrappers' names out of
# the keys.
_KNOWN_HOOKS = ("torch.distributed.fsdp.", "torch.distributed.algorithms._checkpoint.")
_WRAPPED = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


def count_custom_objects(accelerator: Any) -> int:
    """Return how many objects the script has given to `register_for_checkpointing`."""
    return len(accelerator._custom_objects)


def is_defined_in(function: Any, target: PatchPoint) -> bool:
    """Return whether the code of `function` is in the module of `target`.

    The result is False for a subclass's method, and for a wrapper that has copied the stock
    function's name.
    """
    return getattr(function, "__globals__", {}).get("__name__") == target.module


def saves_with_stock_code(trainer: Any) -> bool:
    """Return whether `trainer` writes the model with the stock `_save`, and with no collective.

    A model that transformers itself has sharded is saved with collectives.
    """
    is_collective = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return is_defined_in(trainer._save, TRAINER_SAVE_MODEL) and not is_collective


def run_folder(trainer: Any, trial: Any) -> str:
    """Return the folder in which `trainer` puts this run's checkpoints."""
    return trainer._get_output_dir(trial=trial)


def job_store() -> dist.Store:
    """Return the key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def has_plain_state_dict(module: nn.Module) -> bool:
    """Return whether the module saves only parameters, persistent buffers and 4-bit scales."""
    hooks = [hook for table in STATE_DICT_HOOK_TABLES for hook in vars(module)[table].values()]
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    methods = {name: getattr(module, name) for name in _STATE_DICT_METHODS}
    if bnb.has_stock_state_dict(module):
        del methods["_save_to_state_dict"]
    return all(home.startswith(_KNOWN_HOOKS) for home in homes) and all(
        getattr(method, "__func__", None) is getattr(nn.Module, name)
        for name, method in methods.items()
    )


def note_versions(state: Any, modules: list[tuple[str, nn.Module]]) -> None:
    """Record each module's version on `state`, as `state_dict` does for `load_state_dict`."""
    state._metadata = type(state)((name, {"version": m._version}) for name, m in modules)


def fsdp1_saved_scales(root: Any, module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the scales that a 4-bit layer adds to the state dict of the FSDP1 wrapper `root`.

    Without `use_orig_params` there are none: FSDP1 gives the layer a new parameter without scales.
    """
    if not (bnb.has_stock_state_dict(module) and root._use_orig_params):
        return {}
    return bnb.saved_scales(module.weight)


def fsdp1_key(name: str) -> str:
    """Return `name` without the parts that FSDP1 and activation checkpointing add to it."""
    for wrapped in _WRAPPED:
        name = name.replace(wrapped, "")
    return name


def fsdp1_saved_buffer(root: Any, key: str, buffer: torch.Tensor) -> torch.Tensor:
    """Return `buffer` as FSDP1 would save it.

    Under mixed precision, FSDP1 rounds a buffer at its first use, and casts it back to save it.
    """
    dtype = root.mixed_precision.buffer_dtype
    if dtype is None or not buffer.is_floating_point() or key in root._ignored_buffer_names:
        return buffer
    return (buffer if root._is_root else buffer.to(dtype)).to(root._buffer_name_to_orig_dtype[key])


def fsdp1_uses_original_parameters(root: Any) -> bool:
    return root._use_orig_params
