"""The steps of `save_pretrained` that transformers and PEFT do not offer on their own."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from torch import Tensor


def has_adapters(model: Any) -> bool:
    """Return whether adapters were loaded into a transformers model, without a `PeftModel`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def is_adapter_layer(module: Any) -> bool:
    """Return whether `module` is a wrapper that PEFT has put in the place of a model's layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def is_adapter_target(config: Any, name: str) -> bool:
    """Return whether the PEFT `config` asks for an adapter on the module `name`."""
    from peft.tuners.tuners_utils import check_target_module_exists

    has_targets = getattr(config, "target_modules", None)
    return bool(has_targets and check_target_module_exists(config, name))


def keys_to_save(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Return the keys of `state` that `save_pretrained` writes.

    Each tie keeps one key, and the keys that the model says to leave out are dropped.
    """
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    left_out = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in state.items() if key not in left_out}
    # This function edits `state` in place, and only afterwards raises for ties that the model does
    # not declare. Such ties are saved under each name.
    with contextlib.suppress(RuntimeError):
        remove_tied_weights_from_state_dict(state, model)
    return list(state)


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with the renames and merges undone that transformers makes when it loads."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def forget_4_bit_loading(model: Any) -> None:
    """Remove the 4-bit step from the conversions that the model records from its loading.

    That step joins each weight with its scales, and has no reverse. A reverse is not needed,
    because a layer's state dict separates them again.
    """
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [
            step
            for step in conversions
            if not any(isinstance(op, Bnb4bitDeserialize) for op in getattr(step, "operations", ()))
        ]


def save_adapter_config(model: Any, adapter: str, folder: Path) -> None:
    """Write the config of `adapter` into `folder`, as `save_pretrained` would."""
    config, mapping = copy.deepcopy(model.peft_config[adapter]), None
    # A `PeftModel` records its base model in the config, and saves it for inference.
    if not has_adapters(model):
        base = model._get_base_model_class(is_prompt_tuning=config.is_prompt_learning)
        if config.task_type is None:
            mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
        name = vars(model.get_base_model()).get("name_or_path") or None
        config.base_model_name_or_path = config.base_model_name_or_path or name
        config.inference_mode = True
    config.save_pretrained(str(folder), auto_mapping_dict=mapping)
