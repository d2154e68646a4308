"""Private parts of Hugging Face's libraries. tests/compat/test_hf.py notices when one moves."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

# Attributes of a transformers model. The first lists the class names of its transformer blocks.
BLOCK_CLASSES = "_no_split_modules"
IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"
OPTIONAL_KEYS = "_keys_to_ignore_on_load_missing"
TIED_KEYS = "_tied_weights_keys"
# The lists in which a model names the modules to keep in high precision.
PRECISE_LISTS = (
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_skip_layerwise_casting_patterns",
)
# In safetensors.torch: the last step of `load`, and the step of `load_model` that looks for ties.
TENSORS_FROM_BYTES = "_view2torch"
FIND_TIES = "_remove_duplicate_names"


def only_compares_addresses(module: str | None) -> bool:
    """Return whether this Python module calls `data_ptr()` only to tell tensors apart."""
    return module in ("peft.tuners.tuners_utils", "accelerate.accelerator")


def conversion_tables(model: nn.Module) -> tuple[Any, list[Any], list[Any]]:
    """Return transformers' loading module, and the renamings and converters for `model`."""
    from transformers import conversion_mapping, core_model_loading

    steps = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, core_model_loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, core_model_loading.WeightConverter)]
    return core_model_loading, renamings, converters


def parallel_styles() -> Any:
    """Return transformers' table of the styles that a `tp_plan` or an `ep_plan` can name."""
    try:
        from transformers.distributed import expert_parallel, tensor_parallel  # noqa: F401
    except ImportError as error:
        raise ValueError(
            "Styles given by name need the DTensor styles of a recent transformers, such as 5.27. "
            "Upgrade it, or pass a plan of torch's ParallelStyles."
        ) from error

    return tensor_parallel.ALL_PARALLEL_STYLES


def remove_gradient_all_reduce(module: nn.Module) -> Any:
    """Undo the style "replicated_with_grad_allreduce" on `module`, and return its mesh.

    Return None if the module does not have that style.
    """
    for key, hook in module._forward_pre_hooks.items():
        if getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
            all_reduce = inspect.getclosurevars(hook).nonlocals["_all_reduce_grad"]
            del module._forward_pre_hooks[key]
            return inspect.getclosurevars(all_reduce).nonlocals["mesh"]
    return None


def mark_as_split(module: nn.Module) -> None:
    """Set the flag by which some of transformers' layers see that they have a parallel style."""
    vars(module)["_is_hooked"] = True


def sources_of_ties(model: Any) -> dict[str, str]:
    """Map each name in a tie that the model declares to the name of the tie's source."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    return {source: source for source in declared.values()} | declared


def peft_pattern_value(layer: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """Return the value for `layer` in a PEFT table such as `rank_pattern`, or else `default`."""
    from peft.utils.other import get_pattern_key

    patterns = patterns or {}
    return patterns.get(get_pattern_key(list(patterns), layer), default)
