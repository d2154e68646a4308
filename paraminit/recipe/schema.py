"""Map plain data to a config: check its version and its keys, and resolve the paths in it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from paraminit.errors import ConfigError
from paraminit.modules.matcher import suggestion
from paraminit.recipe import sections, values
from paraminit.recipe.sections import Section, blaming

VERSION = 1
SECTIONS: dict[str, Any] = {
    "norms": sections.Norms,
    "storage": sections.Storage,
    "checkpointing": sections.Checkpointing,
    "compile": sections.Compile,
    "sharding": sections.Sharding,
    "materialize": sections.Materialize,
}
# LLM Foundry's name for `checkpointing.target`, which is accepted at the top level.
FOUNDRY_KEY = "activation_checkpointing_target"

_OPTIONAL = ("storage", "checkpointing", "compile")
_TOP = ("version", "blocks", *SECTIONS, FOUNDRY_KEY)
_KEYS = {name: [key.name for key in dataclasses.fields(kind)] for name, kind in SECTIONS.items()}
_PATHS = (("sharding", "deepspeed"), ("materialize", "weights"))


def read_table(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise ValueError(f"A config is a table of sections, not a {type(data).__name__}.")
    return values.plain(data)


def read_version(value: Any) -> int:
    with blaming("version"):
        if (version := values.count(value)) > VERSION:
            raise ValueError(
                f"This config has version {version}, and this paraminit reads up to version "
                f"{VERSION}. Upgrade paraminit."
            )
    return version


def read_section(name: str, value: Any) -> Section | None:
    """Return the section `name`, given as a section, a dict, a flag or None.

    None turns an optional section off, and gives any other section its defaults.
    """
    kind = SECTIONS[name]
    if isinstance(value, kind):
        return value
    if value is None:
        return None if name in _OPTIONAL else kind()
    if name in _OPTIONAL and values.is_flag(value):
        return kind() if values.flag(value) else None
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{name}: {values.shown(value)} is not a section. Put it under one of its keys: "
            f"{', '.join(f'{name}.{key}' for key in _KEYS[name])}."
        )
    _refuse_unknown(value, _KEYS[name], f"{name}.")
    return kind(**value)


def arguments(data: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `Config` for `data`."""
    # A later version may have keys that this one lacks, so check the version first.
    read_version(data.get("version", VERSION))
    _refuse_unknown(data, _TOP, "")
    return _without_foundry_key(data)


def merged(data: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `data` with `changes`, as `Config.replace` describes."""
    _refuse_unknown(changes, _TOP, "")
    changes = _without_foundry_key(changes)
    data = _without_foundry_key(data) if "checkpointing" in changes else dict(data)
    for name, change in changes.items():
        old = data.get(name)
        if isinstance(change, Section):
            change = change.changed()
        elif isinstance(change, Mapping):
            keys = {**(old if isinstance(old, dict) else {}), **change}
            change = {key: value for key, value in keys.items() if value is not None}
        data[name] = change
    return {name: value for name, value in data.items() if changes.get(name, True) is not None}


def anchored(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return `data`, with each relative path that exists in `folder` made absolute."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, str) and value and os.path.exists(folder / value):
            return value if os.path.isabs(value) else str((folder / value).resolve())
        return value

    for name, key in _PATHS:
        if isinstance(section := data.get(name), dict) and key in section:
            data = data | {name: section | {key: anchor(section[key])}}
    return data


def _without_foundry_key(data: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `data` with `FOUNDRY_KEY` moved to `checkpointing.target`."""
    data = dict(data)
    if FOUNDRY_KEY not in data:
        return data
    target, section = data.pop(FOUNDRY_KEY), data.get("checkpointing")
    if section is None:
        section = {}
    if not isinstance(section, dict) or {"target", "budget"} & set(section):
        raise ConfigError(
            f"{FOUNDRY_KEY}: It is another name for checkpointing.target, and the checkpointing "
            "section chooses the blocks too. Keep one of them."
        )
    with blaming(FOUNDRY_KEY):
        sections.read_target(target)
    return data | {"checkpointing": section | {"target": target}}


def _refuse_unknown(keys: Iterable[Any], known: Iterable[str], prefix: str) -> None:
    for key in keys:
        if key not in known:
            hint = _nearest(str(key), known) or f" The keys here are {', '.join(known)}."
            raise ConfigError(f"{prefix}{key}: There is no such key.{hint}")


def _nearest(key: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown key: the section where it belongs, or the likeliest typo."""
    matches = [f"{name}.{key}" for name, keys in _KEYS.items() if key in keys]
    if key in _TOP:
        matches.append(f"{key} at the top level")
    if matches:
        return f" Did you mean {' or '.join(matches)}?"
    paths = [f"{name}.{section_key}" for name, keys in _KEYS.items() for section_key in keys]
    if key in paths:
        return " Nest it: {1} goes inside the section {0}.".format(*key.split("."))
    return suggestion(key, list(known))
