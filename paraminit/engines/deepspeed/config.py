"""Read and check what a DeepSpeed config says about parameters, without importing DeepSpeed."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch

from paraminit.base.text import decode, parse_json, unique_keys

ConfigLike: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str] | ZeroConfig"

_AUTO = "auto"
_ZERO = "zero_optimization"
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The spellings that DeepSpeed's own validation takes for a boolean.
_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")


@dataclasses.dataclass(frozen=True)
class ZeroConfig:
    """A checked config.

    Attributes:
        values: A copy of the config, with its `"auto"` values as they were.
        stage: The ZeRO stage, from 0 to 3.
        offload: Where stage 3 keeps partitions: `"cpu"`, `"nvme"`, or None for the accelerator.
        enabled: For `"bf16"` and `"fp16"`: True, False, or None for `"auto"`.
    """

    values: dict[str, Any] = dataclasses.field(repr=False)
    stage: int
    offload: str | None
    enabled: dict[str, bool | None]

    @property
    def has_open_precision(self) -> bool:
        """Whether the dtype is undecided: bf16 or fp16 is `"auto"`, and neither is enabled."""
        return None in self.enabled.values() and True not in self.enabled.values()

    def dtype(self, given: torch.dtype | None = None) -> torch.dtype:
        """Return the dtype that the engine trains in.

        `given` decides an `"auto"`, and must not contradict the rest of the config.
        """
        fixed = [_HALVES[key] for key, state in self.enabled.items() if state]
        undecided = [key for key, state in self.enabled.items() if state is None]
        if given is None and self.has_open_precision:
            raise ValueError(
                f'{undecided[0]}.enabled is "auto" in the DeepSpeed config, so the dtype of the '
                "parameters is unknown. Pass dtype= to InitContext or --dtype to the command, or "
                "set it to true or false."
            )
        allowed = fixed or [torch.float32, *(_HALVES[key] for key in undecided)]
        if given is not None and given not in allowed:
            keys = [key for key, dtype in _HALVES.items() if dtype in (given, *fixed)] or _HALVES
            shown = {key: _shown(_AUTO if on is None else on) for key, on in self.enabled.items()}
            states = " and ".join(f"{key}.enabled is {shown[key]}" for key in keys)
            raise ValueError(
                f"dtype={given} contradicts the DeepSpeed config, in which {states}. "
                "Change one of the two, or leave dtype= out."
            )
        return given or allowed[0]

    def for_partitioning(self) -> dict[str, Any]:
        """Return a config for `zero.Init`: the sections that it reads, without `"auto"` values."""
        sections = {key: self.values[key] for key in (_ZERO, "aio", "data_types") if key in self}
        return {**_without_auto(sections), "train_micro_batch_size_per_gpu": 1}

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None


def read_config(config: ConfigLike) -> ZeroConfig:
    """Read a dict, or a JSON or Hjson file. The caller's dict is left as it is."""
    if isinstance(config, ZeroConfig):
        return config
    if isinstance(config, str | os.PathLike):
        config = read_file(Path(config))
    if not isinstance(config, Mapping):
        raise TypeError(
            f"deepspeed= takes a DeepSpeed config as a dict or a path, not {type(config).__name__}."
        )
    values = _copied(config)
    stage = _stage(values)
    enabled = {key: _enabled(values, key) for key in _HALVES}
    if all(enabled.values()):
        raise ValueError("The DeepSpeed config sets both bf16.enabled and fp16.enabled. Keep one.")
    return ZeroConfig(values, stage, _offload(values) if stage == 3 else None, enabled)


def read_file(path: Path) -> dict[str, Any]:
    """Return the unchecked settings in a JSON or Hjson file."""
    if str(path).lstrip().startswith("{") or not path.is_file():
        raise FileNotFoundError(
            f"There is no DeepSpeed config file at {str(path)!r}. Pass its path, or a dict."
        )
    try:
        values = _parse(decode(path.read_bytes()))
    except (ValueError, IndexError) as error:  # hjson runs off the end of some unfinished files
        raise ValueError(f"Cannot read the DeepSpeed config {path}: {error}") from None
    if not isinstance(values, dict) or not values:
        raise ValueError(f"The DeepSpeed config {path} holds no settings. It should be an object.")
    return values


def _parse(text: str) -> Any:
    """Parse JSON with comments, or else Hjson, which DeepSpeed itself reads."""
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        try:
            import hjson  # type: ignore[import-untyped]
        except ImportError:
            raise ValueError(f"{error}. If the file is Hjson, install hjson.") from None
    return hjson.loads(text, object_pairs_hook=unique_keys)


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    if section is not None and not isinstance(section, dict):
        raise ValueError(f"{key} is {section!r} in the DeepSpeed config. It should be an object.")
    return section or {}


def _stage(values: dict[str, Any]) -> int:
    if isinstance(values.get(_ZERO), bool):  # the form of DeepSpeed's first releases
        return int(values[_ZERO])
    stage = _section(values, _ZERO).get("stage", 0)
    if stage not in (0, 1, 2, 3, "0", "1", "2", "3"):
        raise ValueError(
            f"{_ZERO}.stage is {_shown(stage)} in the DeepSpeed config, but the stage decides what "
            "each rank builds. Set it to 0, 1, 2 or 3."
        )
    return int(stage)


def _enabled(values: dict[str, Any], key: str) -> bool | None:
    """Return whether the precision section `key` is enabled, or None for `"auto"`."""
    if key == "bf16" and values.get(key) is None:
        key = "bfloat16"  # its older name
    state = _section(values, key).get("enabled", False)
    if state == _AUTO:
        return None
    if str(state).lower() not in (*_TRUE, *_FALSE):
        raise ValueError(
            f'{key}.enabled is {state!r} in the DeepSpeed config. Use true, false or "auto".'
        )
    return is_on(state)


def is_on(value: Any) -> bool:
    """Return whether DeepSpeed would read `value` as true."""
    return str(value).lower() in _TRUE


def _offload(values: dict[str, Any]) -> str | None:
    """Return where stage 3 offloads parameters, `"cpu"` or `"nvme"`, or None."""
    zero = values[_ZERO]
    offload = _section(zero, "offload_param")
    device = offload.get("device", "cpu" if zero.get("cpu_offload_param") is True else "none")
    if device not in ("none", "cpu", "nvme"):
        raise ValueError(
            f"{_ZERO}.offload_param.device is {_shown(device)} in the DeepSpeed config, but it "
            'decides where partitions go. Set it to "none", "cpu" or "nvme".'
        )
    if device == "nvme" and offload.get("nvme_path") in (None, _AUTO):
        raise ValueError(f"Offload to NVMe needs {_ZERO}.offload_param.nvme_path. Set it.")
    return None if device == "none" else device


def _copied(value: Any) -> Any:
    """Return a copy of nested mappings as dicts. Other values are shared."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value


def _without_auto(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_auto(item) for key, item in value.items() if item != _AUTO}
    return value


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)
