"""The steps of `save_pretrained` that transformers and PEFT do not offer on their own."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from torch import Tensor


def has_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def is_adapter_layer(module: Any) -> bool:
    """Whether PEFT has put `module` in the place of one of the model's."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def is_adapter_target(config: Any, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    has_targets = getattr(config, "target_modules", None)
    return bool(has_targets and check_target_module_exists(config, name))


def kept(model: Any, state: dict[str, Tensor]) -> list[str]:
    """The keys that are stored: one for each tie, and none that the model says to leave out."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    left_out = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in state.items() if key not in left_out}
    # It ends by refusing ties that the model does not declare. Those are stored under each name.
    with contextlib.suppress(RuntimeError):
        remove_tied_weights_from_state_dict(state, model)
    return list(state)


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the renames and merges of loading undone."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def forget_4_bit_loading(model: Any) -> None:
    """Loading a 4-bit checkpoint joins each weight with its scales, and that step has no reverse.

    None is needed, because a layer's state dict has them apart again.
    """
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [
            each
            for each in conversions
            if not any(isinstance(op, Bnb4bitDeserialize) for op in getattr(each, "operations", ()))
        ]


def save_adapter_config(model: Any, adapter: str, folder: Path) -> None:
    config, mapping = copy.deepcopy(model.peft_config[adapter]), None
    if not has_adapters(model):  # a PeftModel, which notes its base and saves for inference
        base = model._get_base_model_class(is_prompt_tuning=config.is_prompt_learning)
        if config.task_type is None:
            mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
        name = vars(model.get_base_model()).get("name_or_path") or None
        config.base_model_name_or_path = config.base_model_name_or_path or name
        config.inference_mode = True
    config.save_pretrained(str(folder), auto_mapping_dict=mapping)
