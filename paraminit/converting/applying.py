"""Apply an adapter to a filled lazy model, with PEFT's own code.

PEFT merges in place, which would change a tied weight under both of its names. So each adapted
weight first gets a tensor of its own, and afterwards the names are tied again where the results are
equal.
"""

import copy
import dataclasses
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from torch import nn

from paraminit import tape
from paraminit.converting import configs, ties
from paraminit.converting.adapters import PREFIX, Adapter, is_in_use
from paraminit.converting.filling import Filled, Unfilled
from paraminit.converting.report import listed
from paraminit.errors import WeightsError
from paraminit.weights.folders import ADAPTER_CONFIG


class Misfit(WeightsError):
    """The adapter was not made for the model's class."""


def apply(adapter: Adapter, config: Any, filled: Filled) -> None:
    """Merge `adapter` into `filled.model`, and replace that attribute with the merged model.

    `config` is the result of `peft_config(adapter)`.
    """
    from peft import get_peft_model
    from peft.tuners.tuners_utils import BaseTunerLayer

    model: Any = filled.model
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*\btie")  # this function handles the ties
        try:
            adapted = get_peft_model(model, copy.deepcopy(config)).eval()
        except ValueError as error:
            raise _misfit(adapter, model, str(error)) from error
        _untie_as_in_run(adapter, adapted)
        filled.retrained = _load_retrained(adapter, adapted)
        _load(adapter, adapted)
        name_counts = Counter(id(p) for _, p in adapted.named_parameters(remove_duplicate=False))
        for layer in [m for m in adapted.modules() if isinstance(m, BaseTunerLayer)]:
            base = layer.get_base_layer()
            for key, parameter in list(base.named_parameters(recurse=False)):
                if name_counts[id(parameter)] > 1:
                    setattr(base, key, nn.Parameter(parameter.detach().clone(), False))
        filled.model = adapted.merge_and_unload()
    if is_tied:
        # PEFT may have cleared this setting. `publishing.py` clears it only if the values differ.
        model.config.tie_word_embeddings = is_tied
    ties.tie_equal(filled.model, filled.groups)


def _untie_as_in_run(adapter: Adapter, adapted: Any) -> None:
    """Untie the weights for which the run saved different values under different names.

    Loading one name's values would otherwise overwrite the other's.
    """
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    saved = {
        k: source
        for k, source in (adapter.of_base | adapter.tensors).items()
        if is_in_use(k, source)
    }
    for _, name in ties.parted(parameters, saved):
        path, _, key = name.rpartition(".")
        untied = nn.Parameter(parameters[name].detach().clone(), False)
        setattr(adapted.get_submodule(path), key, untied)


def _load_retrained(adapter: Adapter, adapted: Any) -> list[str]:
    """Copy in the base tensors that the run has changed, such as norms, and return their names."""
    state, retrained = adapted.state_dict(), []
    in_use = {key: source for key, source in adapter.of_base.items() if is_in_use(key, source)}
    # Older versions of a model saved buffers that it now computes.
    places = state.keys() | dict(adapted.named_buffers(remove_duplicate=False)).keys()
    if stray := [key for key in in_use if key not in places]:
        raise Misfit(
            f"The run {adapter.label} does not fit {type(adapted.get_base_model()).__name__}. "
            f"These tensors have no place: {listed(stray)}. If they are another task's head, set "
            f"task_type in {ADAPTER_CONFIG}. Otherwise name the base model that it was trained "
            "on, or leave them out with --rename NAME=None."
        )
    for key in in_use:
        if key not in state:
            continue
        current, saved = state[key], tape.from_source(in_use[key])
        if current.shape != saved.shape:
            shapes = f"{tuple(saved.shape)} there and {tuple(current.shape)} in the model"
            raise _misfit(adapter, adapted.get_base_model(), f"{key} is {shapes}.")
        if Unfilled.behind(current) or not ties.are_equal_but_for_dtype(current, saved):
            current.copy_(saved)
            retrained.append(key.removeprefix(PREFIX))
    return retrained


def _load(adapter: Adapter, adapted: Any) -> None:
    """Load the adapter's tensors. Raise `Misfit` if some are missing or have no place."""
    from peft import set_peft_model_state_dict

    model = adapted.get_base_model()
    tensors = adapter.tensors
    # PEFT saves a trained embedding a second time if it was resized, and never reads that copy.
    repeated = {key for key in tensors if ".modules_to_save." in key}
    repeated = {key for key in repeated if key.replace(".modules_to_save.", ".") in tensors}
    state = {k: tape.from_source(source) for k, source in tensors.items() if k not in repeated}
    try:
        result = set_peft_model_state_dict(adapted, state)
    except KeyError as error:
        raise _misfit(adapter, model, f"It lacks {error.args[0]}.") from error
    except RuntimeError as error:
        raise _misfit(
            adapter, model, ". ".join(str(error).split("\n\t")[1:4]) or str(error)
        ) from error
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    absent = set(result.missing_keys)
    # A tensor that several layers share is read under one of its names only.
    loaded = {id(tensor) for name, tensor in parameters.items() if name not in absent}
    if stray := [
        key.replace(".default", "")
        for key in result.unexpected_keys
        if id(parameters.get(f"{key}.default")) not in loaded
    ]:
        raise _misfit(adapter, model, f"These tensors have no place: {listed(stray)}.")
    # The layers list the tensors that they rebuild from the config, such as AdaLoRA's `ranknum`.
    remade = {name for m in adapted.modules() for name in getattr(m, "other_param_names", ())}
    if missing := [
        name.replace(".default", "")
        for name, tensor in parameters.items()
        if "default" in name.split(".") and id(tensor) not in loaded
        if remade.isdisjoint(name.split("."))
    ]:
        raise _misfit(adapter, model, f"It lacks {listed(missing)}.")


def _misfit(adapter: Adapter, model: nn.Module, cause: str) -> Misfit:
    return Misfit(
        f"The adapter {adapter.label} does not fit {type(model).__name__}. {cause} If "
        "this is the model that it was trained on, match the names with --rename OLD=NEW."
    )


def peft_config(adapter: Adapter) -> Any:
    """Return PEFT's config object for the adapter. Raise if the adapter cannot be merged."""
    try:
        import peft
    except ImportError:
        raise ImportError("--adapter needs `pip install peft`.") from None
    path, kind = f"{ADAPTER_CONFIG} of {adapter.label}", adapter.config.get("peft_type")
    if not isinstance(kind, str) or kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise ValueError(f"The peft_type in {path} is {kind!r}, which PEFT does not know.")
    _check_types(peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind], adapter.config, path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ADAPTER_CONFIG).write_bytes(configs.to_bytes(adapter.config))
        try:
            config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind].from_pretrained(folder)
        except (ValueError, TypeError) as error:
            raise ValueError(f"PEFT cannot read {path}: {error}") from error
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(
            f"{adapter.label} is a {kind} adapter. It adds to the model's input, and cannot be "
            "merged into its weights."
        )
    config.inference_mode, config.base_model_name_or_path = True, None
    return config


def _check_types(config_class: Any, config: configs.Json, path: str) -> None:
    """Raise if a boolean or numeric setting has the wrong type.

    PEFT takes the string "false" for true, and fails on other wrong types without naming the
    setting.
    """
    for field in dataclasses.fields(config_class):
        kind, value = getattr(field.type, "__name__", field.type), config.get(field.name)
        if kind == "bool":
            is_wrong, wanted = isinstance(value, str), "true or false"
        elif field.name == "r":
            is_wrong, wanted = not isinstance(value, int), "a whole number"
        else:
            is_wrong, wanted = not isinstance(value, int | float), "a number"
        if kind in ("bool", "int", "float") and is_wrong:
            if field.name in config and field.default is not None:
                raise ValueError(f"{field.name} in {path} is {value!r}, and must be {wanted}.")
