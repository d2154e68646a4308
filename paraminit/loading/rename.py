"""Apply `rename=`, the caller's changes to a checkpoint's keys, and suggest one if none fits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

from paraminit.errors import WeightsError
from paraminit.managed.laziness import some_of
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error

Rename: TypeAlias = Mapping[Any, str | None] | Callable[[str], str | None]


def renamed(checkpoint: Checkpoint, rename: Rename | None) -> dict[str, str]:
    """Return the checkpoint's keys by their new names, without the keys that `rename` drops."""
    if isinstance(rename, Mapping):
        rename = _as_function(rename, checkpoint.tensors)
    keys: dict[str, str] = {}
    for key in checkpoint.tensors:
        name = rename(key) if rename else key
        if name is None:
            continue
        if not isinstance(name, str):
            raise TypeError(f"rename= gave {name!r} for {key}. It must give a name, or None.")
        if keys.setdefault(name, key) != key:
            raise load_error(
                checkpoint.label, f"rename= gives {keys[name]} and {key} one name, {name}."
            )
    return keys


def _as_function(
    mapping: Mapping[Any, str | None], keys: Collection[str]
) -> Callable[[str], str | None]:
    """Turn a `rename=` mapping into a function from a key to its new name, or to None.

    A rule for a whole key changes that key alone. Any other rule applies once to each key.
    """
    if odd := [old for old in mapping if not isinstance(old, str | re.Pattern)]:
        raise TypeError(f"rename= has the key {odd[0]!r}. Use strings or compiled patterns.")
    patterns = {old: new for old, new in mapping.items() if isinstance(old, re.Pattern)}
    parts = {
        old.strip("."): new
        for old, new in mapping.items()
        if isinstance(old, str) and old not in keys
    }

    def rename(key: str) -> str | None:
        if key in mapping:
            return mapping[key]
        for pattern, new in patterns.items():
            if new is None and pattern.search(key):
                return None
            key = pattern.sub(new or "", key, count=1)
        return _replace_parts(key.split("."), parts)

    return rename


def _replace_parts(rest: list[str], changes: dict[str, str | None]) -> str | None:
    """Apply `changes` to a key's dotted parts, and return the new key, or None to drop it.

    This works from left to right, and tries the longest run of parts first. A replacement is not
    looked at again. The rule for the empty string adds a prefix.
    """
    done, used = [changes.get("", "")], set()
    while rest:
        runs = ((size, ".".join(rest[:size])) for size in range(len(rest), 0, -1))
        size, old = next(
            ((n, run) for n, run in runs if run in changes and run not in used), (1, "")
        )
        done.append(changes[old] if old else rest[0])
        used.add(old)
        rest = rest[size:]
    if None in done:
        return None
    return ".".join(part.strip(".") for part in done if part)


def nothing_matches(
    checkpoint: Checkpoint, rename: Rename | None, names: list[str]
) -> WeightsError:
    """Return the error for a checkpoint of which no tensor has a place in the model."""
    keys = [plain_name(name) for name in renamed(checkpoint, rename)]
    return load_error(
        checkpoint.label,
        f"none of its {len(keys)} tensors has a place in the model.\n"
        f"  The checkpoint has: {some_of(keys, 6)}\n"
        f"  The model has: {some_of(names, 6)}\n"
        f"If they are the same tensors, pass {_suggestion(keys, names)}.",
    )


def _suggestion(keys: list[str], names: list[str]) -> str:
    """Suggest the change of prefix that would match the most keys, if it matches over half."""
    heads = defaultdict(list)
    for head, tail in (cut for name in names for cut in _cuts(name)):
        heads[tail].append(head)
    cuts = (cut for key in keys[:1000] for cut in _cuts(key))
    changes = Counter((old, new) for old, tail in cuts for new in heads[tail][:4])
    if not changes or (best := changes.most_common(1)[0])[1] * 2 <= min(len(keys), 1000):
        return "rename= with a mapping or a function"
    return f"rename={dict([best[0]])}"


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut `name` into a prefix and a rest: at its start, and after each dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return ((name[:start], name[start:]) for start in starts)
