"""Edit a config.json, so that it describes the new weights.

The file is edited directly. If transformers wrote it again, it would get the layout of the
installed version, which programs with an older version may misread.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch

Json: TypeAlias = dict[str, Any]
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_TIE = "tie_word_embeddings"


def to_bytes(config: Json) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def without_quantization(config: Json) -> Json:
    return _without(config, _QUANTIZATION_KEYS)


def are_of_one_model(first: Json, second: Json) -> bool:
    """Return whether two configs are equal, apart from settings that vary between saves."""
    of_the_save = (*_DTYPE_KEYS, *_QUANTIZATION_KEYS, "transformers_version", "use_cache")
    return _without(first, of_the_save) == _without(second, of_the_save)


def with_dtype(config: Json, usual: torch.dtype, present: Collection[torch.dtype]) -> Json:
    """Replace each float dtype in `config` that is not among `present` with `usual`.

    `from_pretrained` casts to the stated dtype, so the weights must have that dtype.
    """
    names = [_name(dtype) for dtype in present]

    def edited(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: edited(inner, item) for inner, item in value.items()}
        is_float = key in _DTYPE_KEYS and isinstance(value, str) and "float" in value
        return _name(usual) if is_float and value not in names else value

    return edited("", config)


def stating_dtype(config: Json, dtype: torch.dtype) -> Json:
    """Return `config` with `dtype` added, unless it states a dtype already."""
    return config if any(map(config.get, _DTYPE_KEYS)) else config | {"dtype": _name(dtype)}


def values_of(config: Any) -> Json:
    """Return all the settings of a transformers config object, including its defaults."""
    return json.loads(config.to_json_string(use_diff=False))


def with_changes(config: Json, before: Mapping[str, Any], after: Mapping[str, Any]) -> Json:
    """Return `config` with the settings that changed between `before` and `after`.

    Both are `values_of` the config object that was made from `config`.
    """
    config = dict(config)
    for key, value in after.items():
        if value == before.get(key) or key.startswith("_") or key in _DTYPE_KEYS:
            continue
        is_part = key.endswith("config") and isinstance(config.get(key), dict)
        config[key] = with_changes(config[key], before[key], value) if is_part else value
        if key == "id2label":
            config.pop("num_labels", None)
    return config


def untied(config: Json, config_class: Any) -> Json | None:
    """Return `config` with its word embeddings untied, or None if the class always ties them.

    For such a class, as for T5, the setting means something else.
    """
    config = config | {_TIE: False}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {_TIE: False}
    return None if getattr(config_class.from_dict(json.loads(to_bytes(config))), _TIE) else config


def _without(config: Json, keys: Collection[str]) -> Json:
    return {
        key: _without(value, keys) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in keys
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
