"""Read and write config files as plain data, in YAML, JSON or TOML."""

import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any

from paraminit.base.sizes import format_size
from paraminit.base.text import decode, parse_json, unique_keys
from paraminit.recipe.values import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY

MAX_BYTES = 256 * 1024

_SYNTAXES = {".yaml": "YAML", ".yml": "YAML", ".json": "JSON", ".jsonc": "JSON", ".toml": "TOML"}
# TOML's parser takes quadratic time over the parts of a dotted key.
_ENDLESS_KEY = re.compile(r"(?:\.[^.,=\n]+){200}")


def syntax_of(path: Path) -> str:
    if path.suffix.lower() not in _SYNTAXES:
        raise ValueError(
            "The name must end in .yaml, .yml, .json or .toml, which tells the syntax."
        )
    return _SYNTAXES[path.suffix.lower()]


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, -16 or -32 file, with no BOM and with plain line ends."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"It is larger than {format_size(MAX_BYTES)}, which no config is.")
    try:
        return decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None


def parse(text: str, syntax: str) -> Any:
    try:
        return {"YAML": _parse_yaml, "JSON": parse_json, "TOML": _parse_toml}[syntax](text)
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not valid JSON. {error}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def render(data: dict[str, Any], syntax: str) -> str:
    if syntax == "YAML":
        return _library("yaml", syntax).safe_dump(data, sort_keys=False, allow_unicode=True)
    if syntax == "TOML":
        return _library("tomli_w", syntax).dumps(_without_nulls(data))
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def _library(name: str, syntax: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        message = f"{syntax} configs need the {name} module: pip install 'paraminit[config]'."
        raise ImportError(message, name=name) from None


def _parse_toml(text: str) -> Any:
    toml = _library("tomllib" if sys.version_info >= (3, 11) else "tomli", "TOML")
    if _ENDLESS_KEY.search(text):
        raise ValueError(TOO_DEEP)
    try:
        return toml.loads(text) or None
    except toml.TOMLDecodeError as error:
        raise ValueError(f"It is not valid TOML. {error}.") from None


def _parse_yaml(text: str) -> Any:
    yaml = _library("yaml", "YAML")
    try:
        _check_yaml_size(yaml, text)
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_yaml_keys(yaml, root)
        return loader.construct_document(root)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f": line {mark.line + 1} column {mark.column + 1}" if mark else ""
        what = ", ".join(filter(None, (error.context, error.problem))) if mark else str(error)
        raise ValueError(f"It is not valid YAML{where}: {' '.join(what.split())}.") from None


def _check_yaml_size(yaml: Any, text: str) -> None:
    """Raise if the document is too large or too deep.

    An alias counts as everything that it stands for, since a few lines of aliases can expand to
    billions of values.
    """
    total, sizes, opened = 0, {}, []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise ValueError(TOO_MANY if total > MAX_VALUES else TOO_DEEP)


def _check_yaml_keys(yaml: Any, node: Any) -> None:
    """Raise on duplicate keys, of which PyYAML would silently keep the last."""
    if isinstance(node, yaml.MappingNode):
        unique_keys(
            [(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        )
        for _, child in node.value:
            _check_yaml_keys(yaml, child)
    elif isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _check_yaml_keys(yaml, child)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
