"""Build the model that a transformers config describes."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from paraminit.converting import configs
from paraminit.weights.folders import CONFIG

Build: TypeAlias = Callable[[], nn.Module]


class UnknownModel(ValueError):
    """A config names no model that can be built here. The message says why."""


def builder(config: configs.Json, path: Path, trust_remote_code: bool, may_guess: bool) -> Build:
    """Return a function that builds the model of `config`, which was read from `path`.

    With `may_guess`, an unknown class is replaced by the model type's language model, or by its
    base model if it has none.
    """
    if not isinstance(kind := config.get("model_type"), str):
        raise UnknownModel(f"{path} has no model_type")
    try:
        import transformers
    except ImportError:
        raise UnknownModel(f"reading {path} needs `pip install transformers`") from None
    names = config.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"architectures in {path} is {names!r}, and must be a list of classes.")
    is_unknown = bool(names) and not any(hasattr(transformers, name) for name in names)
    runs_own_code = bool(config.get("auto_map")) and trust_remote_code
    if not runs_own_code and (is_unknown or kind not in transformers.CONFIG_MAPPING):
        if config.get("auto_map"):
            raise UnknownModel(f"{path} names code of its own. To run it, pass --trust-remote-code")
        if kind not in transformers.CONFIG_MAPPING:
            raise UnknownModel(f"transformers does not know the model_type {kind!r} of {path}")
        if not may_guess:
            raise UnknownModel(f"transformers does not know the class {names[0]} of {path}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(configs.to_bytes(config))
        try:
            parsed = transformers.AutoConfig.from_pretrained(
                path.parent if runs_own_code else folder,
                trust_remote_code=runs_own_code,
                attn_implementation="eager",  # the model never runs, and needs no kernels
            )
        except Exception as error:
            raise ValueError(f"transformers cannot read {path} ({_cause(error)}).") from error
    forget_dtype(parsed)

    def build() -> nn.Module:
        copied = copy.deepcopy(parsed)
        try:
            return ((runs_own_code and _remote_constructor(copied)) or constructor(copied))()
        except Exception as error:
            cause = f"transformers cannot build the model of {path} ({_cause(error)})"
            # A missing package does not mean that the config is wrong. Any other error does.
            raise (UnknownModel if isinstance(error, ImportError) else ValueError)(cause) from error

    return build


def constructor(config: Any) -> Build:
    """Return a builder for the class that the config names.

    Without such a class, use the model type's language model, or else its base model.
    """
    import transformers

    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return functools.partial(getattr(transformers, architecture), config)
    heads = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_MASKED_LM_MAPPING]
    if getattr(config, "is_encoder_decoder", False):
        heads.insert(0, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    if not getattr(config, "is_decoder", True):
        heads.insert(-2, transformers.MODEL_FOR_MASKED_LM_MAPPING)
    for mapping in heads:
        if type(config) in mapping:
            return functools.partial(mapping[type(config)], config)
    return functools.partial(transformers.AutoModel.from_config, config)


def forget_dtype(config: Any) -> None:
    """Clear the dtype of `config` and its sub-configs.

    That dtype says how a checkpoint was saved, and must not decide how the model is built.
    """
    config.dtype = None
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            forget_dtype(inner)


def remote_auto_class(config: Any, architecture: str) -> Any:
    """Return the auto class that leads to `architecture` in the model's own code, or None."""
    import transformers

    for auto, target in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(target).endswith(f".{architecture}"):
            return getattr(transformers, auto, None)
    return None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _remote_constructor(config: Any) -> Build | None:
    targets = [str(target).rpartition(".")[2] for target in config.auto_map.values()]
    for name in config.architectures or targets[::-1]:
        if auto := remote_auto_class(config, name):
            return functools.partial(auto.from_config, config, trust_remote_code=True)
    return None
