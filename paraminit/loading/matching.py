"""Decide which of a checkpoint's tensors goes into which entry of the model.

A checkpoint and a model may each wrap the same network in their own way. A reading is one way to
line them up: a network in the model, a prefix to strip from the keys, and whether to apply
transformers' conversions. Each reading is scored, and the one that fits the most tensors is taken.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from paraminit.base.source import Source
from paraminit.loading.adapters import Adapters
from paraminit.loading.conversions import Conversions, Route, is_obsolete, is_pretrained
from paraminit.loading.entries import Entry, Found
from paraminit.loading.rename import Rename, renamed
from paraminit.loading.ties import repeated
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import walk
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error
from paraminit.weights.nesting import HOLDERS

_OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class Match(NamedTuple):
    """Where one checkpoint's tensors go.

    Attributes:
        found: The values for each entry that the checkpoint has.
        unused: The keys that have no place in the model.
        harmless: The unused keys that are not weights, or that the caller or transformers drops.
        beside: The keys that a trainer saved beside the model's state dict, and not in it.
        names: The name that each key would have in the model, whether or not the model has it.
        path: The prefix of `network` in the model.
        network: The module that the checkpoint was saved from: the model, or a module inside it.
    """

    found: dict[Entry, Found]
    unused: list[str]
    harmless: set[str]
    beside: set[str]
    names: dict[str, str]
    path: str
    network: nn.Module

    @property
    def stray(self) -> list[str]:
        """The unused keys, except the harmless ones."""
        return [key for key in self.unused if key not in self.harmless]


@dataclass
class _Reading:
    """One way to line up a checkpoint with the model: a module, and the keys under one prefix.

    Attributes:
        path: The prefix of `module` in the model.
        entries: The module's entries, by their names and aliases relative to it.
        keys: The checkpoint's keys, by their names without the stripped prefix.
        routes: For each name in `keys` that has a place, the name in `entries` that it goes to.
    """

    path: str
    module: nn.Module
    entries: dict[str, list[Entry]]
    keys: dict[str, str]
    conversions: Conversions | None = None
    routes: dict[str, Route] = field(default_factory=dict)

    def __post_init__(self) -> None:
        routes = self.conversions.routes(self.keys, self.entries) if self.conversions else {}
        for name in routes or self.keys:
            route = routes.get(name)
            if route is None or route.name not in self.entries:
                route = next((Route(n) for n in self._spellings(name) if n in self.entries), None)
            if route is not None:
                self.routes[name] = route

    def _spellings(self, name: str) -> Iterator[str]:
        """Yield the names to try for `name`: old or new, with or without the base's prefix."""
        base = getattr(self.module, "base_model_prefix", "")
        olds = [old for old in _OLD_NAMES if f".{name}".endswith(f".{old}")]
        for spelling in (name, *(name.removesuffix(old) + _OLD_NAMES[old] for old in olds)):
            yield from (spelling, f"{base}.{spelling}", spelling.removeprefix(f"{base}."))

    def score(self, sources: dict[str, Source]) -> tuple[int, int]:
        """Return how many keys have an entry of their shape, and how many have any entry."""
        fitting = sum(
            pattern is not None or sources[self.keys[name]].shape == self.entries[to][0].shape
            for name, (to, pattern) in self.routes.items()
        )
        return fitting, len(self.routes)


def match(
    model: nn.Module, entries: dict[str, Entry], checkpoint: Checkpoint, rename: Rename | None
) -> Match:
    """Match a checkpoint to the model's `entries` by the best reading, after applying `rename`."""
    new_names = {
        name: key
        for name, key in renamed(checkpoint, rename).items()
        if key not in checkpoint.optimizer
    }
    keys = {plain_name(name): key for name, key in new_names.items()}
    # Of two keys that differ only in a wrapper's prefix, the bare one loads, and the other
    # is unused.
    keys.update((name, key) for name, key in new_names.items() if name in keys)
    reading = _best(model, Adapters(model).aliases(entries, list(keys)), keys, checkpoint)
    by_name: dict[str, Found] = {}
    for name, item in _gather(reading, checkpoint).items():
        for entry in reading.entries.get(name, ()):
            _add(by_name, entry.name, item, checkpoint.label)
    found = {entries[name]: item for name, item in by_name.items()}
    used = {key for item in found.values() for key in item.keys}
    # A key outside the best reading still loads if the model has its exact name.
    for name, key in keys.items():
        if key not in used and name in entries and entries[name] not in found:
            found[entries[name]] = Found(checkpoint.tensors[key], [key])
            used.add(key)
    unused = [key for key in checkpoint.tensors if key not in used]
    candidates = set(new_names.values())
    beside = _beside(checkpoint, used or set(reading.keys.values()))
    harmless = {
        key
        for key in unused
        if key not in candidates
        or is_obsolete(reading.module, key)
        or (key in beside and len(checkpoint.tensors[key].shape) < 2)
    }
    names = _names_in_model(reading)
    return Match(found, unused, harmless, beside, names, *_saved_from(model, reading))


def _beside(checkpoint: Checkpoint, used: set[str]) -> set[str]:
    """Return the keys outside the nested dict that has all `used` keys.

    The result is empty if the used keys are in several dicts, or if their dict is an item of a
    list.
    """
    sections = {checkpoint.sections.get(key, "") for key in used}
    if len(sections) != 1 or re.search(r"(^|\.)\d+\.", section := sections.pop()):
        return set()
    if not section:
        return set(checkpoint.sections)
    return {key for key in checkpoint.tensors if not key.startswith(section)}


def _names_in_model(reading: _Reading) -> dict[str, str]:
    """Return the name that each key of the reading would have in the model.

    Every key gains or loses the base model's prefix in the same way as the first matched key.
    """
    name, route = next(iter(reading.routes.items()), ("", Route("")))
    gained = route.name.removesuffix(name) if route.name.endswith(name) else ""
    lost = name.removesuffix(route.name) if name.endswith(route.name) else ""
    return {
        key: reading.path + gained + name.removeprefix(lost) for name, key in reading.keys.items()
    }


def _saved_from(model: nn.Module, reading: _Reading) -> tuple[str, nn.Module]:
    """Return the path and the module of the network that the checkpoint was saved from.

    A reading may reach into a wrapper by adding a prefix, which is then part of the network's path.
    """
    name, route = next(iter(reading.routes.items()), ("", Route("")))
    path = reading.path + (route.name.removesuffix(name) if route.name.endswith(name) else "")
    networks = networks_in(model)
    path = max(filter(path.startswith, networks), key=len)
    return path, networks[path]


def _best(
    model: nn.Module, entries: dict[str, list[Entry]], keys: dict[str, str], checkpoint: Checkpoint
) -> _Reading:
    """Return the reading with the best score. Raise if two separate networks fit equally well.

    Among equal scores the first reading wins, so a model's own state dict is never converted.
    """
    scored = []
    for reading in _readings(model, entries, keys):
        scored.append((reading.score(checkpoint.tensors), reading))
        if scored[-1][0][0] == len(keys) and not reading.path:
            return reading
    top, best = max(scored, key=lambda pair: pair[0])
    if not best.routes:
        return _for_hooks(model, entries, keys, checkpoint)
    for score, other in scored:
        if score == top and not other.path.startswith(best.path):
            if not best.path.startswith(other.path):
                raise load_error(
                    checkpoint.label,
                    f"it fits both {best.path[:-1]} and {other.path[:-1]}. Choose one, as in "
                    f"paraminit.load(model.{best.path[:-1]}, weights).",
                )
    return best


def _for_hooks(
    model: nn.Module, entries: dict[str, list[Entry]], keys: dict[str, str], checkpoint: Checkpoint
) -> _Reading:
    """Return the reading for when no name fits: the checkpoint's largest state dict, as it is.

    The model's load hooks may still rename its keys.
    """
    sections = Counter(checkpoint.sections.get(key, "") for key in keys.values())
    section = max(sections, key=sections.__getitem__, default="")
    under = {n.removeprefix(section): key for n, key in keys.items() if n.startswith(section)}
    return _Reading("", model, entries, under)


def _readings(
    model: nn.Module, entries: dict[str, list[Entry]], keys: dict[str, str]
) -> Iterator[_Reading]:
    """Yield a reading for each network and prefix, without and then with conversions."""
    prefixes = sorted({prefix for name in keys for prefix in _holder_prefixes(name)}, key=len)
    for path, module in networks_in(model).items():
        inner = {n.removeprefix(path): items for n, items in entries.items() if n.startswith(path)}
        for prefix in dict.fromkeys([*prefixes, *(prefix + path for prefix in prefixes), path]):
            under = {n.removeprefix(prefix): key for n, key in keys.items() if n.startswith(prefix)}
            yield _Reading(path, module, inner, under)
            if under and is_pretrained(module):
                yield _Reading(path, module, inner, under, Conversions(module))


def _holder_prefixes(name: str) -> Iterator[str]:
    """Yield the prefixes of `name` that consist only of wrappers' names, starting with none."""
    prefix = ""
    for part in name.split("."):
        yield prefix
        if part not in HOLDERS:
            return
        prefix += f"{part}."


def networks_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by prefix, the modules that a checkpoint may have been saved from.

    These are the model, the modules that it merely wraps, and the modules inside it that have
    `from_pretrained`. Nothing inside a transformers model counts.
    """
    networks: dict[str, nn.Module] = {}
    for name, module in walk(model):
        path = plain_name(f"{name}.") if name else ""
        is_wrapped = all(part in HOLDERS for part in path.split(".")[:-1])
        if is_wrapped or hasattr(type(module), "from_pretrained"):
            if not any(
                is_pretrained(outer) and path.startswith(at) for at, outer in networks.items()
            ):
                networks[path] = module
    return networks


def _gather(reading: _Reading, checkpoint: Checkpoint) -> dict[str, Found]:
    """Return the values for each name that the reading routes to, running its converters."""
    found: dict[str, Found] = {}
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, (to, pattern) in reading.routes.items():
        key = reading.keys[name]
        if pattern is not None:
            groups[to].append((pattern, key))
        elif name == to or reading.routes.get(to) != Route(to):
            # If the checkpoint has the model's own name too, another spelling is unused, as in
            # `load_state_dict`.
            _add(found, to, Found(checkpoint.tensors[key], [key]), checkpoint.label)
    for to, group in groups.items():
        assert reading.conversions is not None
        keys = [key for _, key in group]
        try:
            converted = reading.conversions.convert(
                to, [(p, checkpoint.tensors[k]) for p, k in group]
            )
        except Exception as error:
            cause = f"transformers could not make {to} from {some_of(keys)}: {error}"
            raise load_error(checkpoint.label, cause) from error
        for name, source in converted.items():
            _add(found, name, Found(source, keys), checkpoint.label)
    return found


def _add(found: dict[str, Found], name: str, item: Found, label: str) -> None:
    """Add `item` under `name`. If the name has values already, both must be equal."""
    found[name] = repeated(label, name, found[name], item) if name in found else item
