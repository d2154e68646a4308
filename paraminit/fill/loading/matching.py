"""Decide which of a checkpoint's tensors goes into which entry.

A checkpoint and a model may each wrap the same network in their own way. Every known way to line
them up is a reading, and the reading that fits the most tensors is taken.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from paraminit import tape
from paraminit.errors import WeightsError
from paraminit.fill.loading.conversions import Conversions, Route, is_obsolete, is_pretrained
from paraminit.fill.loading.entries import Aliases, Entry
from paraminit.fill.loading.rename import Rename, renamed
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import walk
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import refuse

# What DDP, PEFT, trainers and their checkpoints call the network that they hold.
HOLDERS = {"module", "model", "base_model", "state_dict", "model_state_dict", "app", "state"}
OPTIMIZER = re.compile(r"(^|\.)optim(izer)?s?(_states?|_state_dict)?\.")
_OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class Found(NamedTuple):
    source: tape.Source
    keys: list[str]


class Match(NamedTuple):
    """`harmless` are the unused keys that `strict` overlooks.

    `network` is the module that the checkpoint was saved from: the model, or one inside it.
    """

    found: dict[Entry, Found]
    unused: list[str]
    harmless: set[str]
    network: nn.Module


@dataclass
class _Reading:
    """The keys under a prefix, as the names of one module of the model."""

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
        base = getattr(self.module, "base_model_prefix", "")
        olds = [old for old in _OLD_NAMES if f".{name}".endswith(f".{old}")]
        for spelling in (name, *(name.removesuffix(old) + _OLD_NAMES[old] for old in olds)):
            yield from (spelling, f"{base}.{spelling}", spelling.removeprefix(f"{base}."))

    def score(self, sources: dict[str, tape.Source]) -> tuple[int, int]:
        """How many keys fit their entry, and how many have one."""
        fitting = sum(
            pattern is not None or sources[self.keys[name]].shape == self.entries[to][0].shape
            for name, (to, pattern) in self.routes.items()
        )
        return fitting, len(self.routes)


def match(
    model: nn.Module, entries: dict[str, Entry], checkpoint: Checkpoint, rename: Rename | None
) -> Match:
    new_names = renamed(checkpoint, rename)
    keys = {plain_name(name): key for name, key in new_names.items()}
    reading = _best(model, Aliases(model, entries).for_keys(list(keys)), keys, checkpoint)
    if not reading.routes:
        raise _nothing_matches(checkpoint.label, list(keys), list(entries))
    found = {
        entry: item
        for name, item in _gather(reading, checkpoint).items()
        for entry in reading.entries.get(name, ())
    }
    used = {key for item in found.values() for key in item.keys}
    for name, key in keys.items():  # Other keys still load if the model has their exact name.
        if key not in used and name in entries and entries[name] not in found:
            found[entries[name]] = Found(checkpoint.tensors[key], [key])
            used.add(key)
    unused = [key for key in checkpoint.tensors if key not in used]
    kept = set(new_names.values())
    harmless = {
        key
        for key in unused
        if key not in kept or OPTIMIZER.search(key) or is_obsolete(reading.module, key)
    }
    return Match(found, unused, harmless, _saved_from(model, reading))


def _saved_from(model: nn.Module, reading: _Reading) -> nn.Module:
    """A reading may reach into a wrapper by adding a prefix, which is then the network's path."""
    name, route = next(iter(reading.routes.items()))
    path = reading.path + (route.name.removesuffix(name) if route.name.endswith(name) else "")
    networks = _networks(model)
    return networks[max(filter(path.startswith, networks), key=len)]


def _best(
    model: nn.Module, entries: dict[str, list[Entry]], keys: dict[str, str], checkpoint: Checkpoint
) -> _Reading:
    """Among equals the first wins, so a model's own state_dict is never converted."""
    scored = []
    for reading in _readings(model, entries, keys):
        scored.append((reading.score(checkpoint.tensors), reading))
        if scored[-1][0][0] == len(keys) and not reading.path:
            return reading
    top, best = max(scored, key=lambda pair: pair[0])
    for score, other in scored:
        if score == top and best.routes and not other.path.startswith(best.path):
            if not best.path.startswith(other.path):
                raise refuse(
                    checkpoint.label,
                    f"it fits both {best.path[:-1]} and {other.path[:-1]}. Choose with "
                    f"rename={{'': {best.path!r}}}, or materialize that part alone.",
                )
    return best


def _readings(
    model: nn.Module, entries: dict[str, list[Entry]], keys: dict[str, str]
) -> Iterator[_Reading]:
    prefixes = sorted({prefix for name in keys for prefix in _holder_prefixes(name)}, key=len)
    for path, module in _networks(model).items():
        inner = {n.removeprefix(path): found for n, found in entries.items() if n.startswith(path)}
        for prefix in dict.fromkeys([*prefixes, *(prefix + path for prefix in prefixes), path]):
            under = {n.removeprefix(prefix): key for n, key in keys.items() if n.startswith(prefix)}
            yield _Reading(path, module, inner, under)
            if under and is_pretrained(module):
                yield _Reading(path, module, inner, under, Conversions(module))


def _holder_prefixes(name: str) -> Iterator[str]:
    prefix = ""
    for part in name.split("."):
        yield prefix
        if part not in HOLDERS:
            return
        prefix += f"{part}."


def _networks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a checkpoint may be of: the model, what it wraps, and libraries' models."""
    found: dict[str, nn.Module] = {}
    for name, module in walk(model):
        path = plain_name(f"{name}.") if name else ""
        is_held = all(part in HOLDERS for part in path.split(".")[:-1])
        if is_held or hasattr(type(module), "from_pretrained"):
            if not any(is_pretrained(outer) and path.startswith(at) for at, outer in found.items()):
                found[path] = module
    return found


def _gather(reading: _Reading, checkpoint: Checkpoint) -> dict[str, Found]:
    found: dict[str, Found] = {}
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, (to, pattern) in reading.routes.items():
        key = reading.keys[name]
        if pattern is not None:
            groups[to].append((pattern, key))
        elif to not in found or name == to:
            found[to] = Found(checkpoint.tensors[key], [key])
    for to, group in groups.items():
        assert reading.conversions is not None
        keys = [key for _, key in group]
        try:
            made = reading.conversions.convert(to, [(p, checkpoint.tensors[k]) for p, k in group])
        except Exception as error:
            cause = f"transformers could not make {to} from {some_of(keys)}: {error}"
            raise refuse(checkpoint.label, cause) from error
        found.update({name: Found(source, keys) for name, source in made.items()})
    return found


def _nothing_matches(label: str, keys: list[str], names: list[str]) -> WeightsError:
    return refuse(
        label,
        f"none of its {len(keys)} tensors has a place in the model.\n"
        f"  The checkpoint has: {some_of(keys, 6)}\n"
        f"  The model has: {some_of(names, 6)}\n"
        f"If they are the same tensors, pass {_suggestion(keys, names)}.",
    )


def _suggestion(keys: list[str], names: list[str]) -> str:
    """The change of prefix that would match the most keys."""
    heads = defaultdict(list)
    for head, tail in (cut for name in names for cut in _cuts(name)):
        heads[tail].append(head)
    cuts = (cut for key in keys[:1000] for cut in _cuts(key))
    changes = Counter((old, new) for old, tail in cuts for new in heads[tail][:4])
    if not changes or (best := changes.most_common(1)[0])[1] * 2 <= min(len(keys), 1000):
        return "rename= with a mapping or a function"
    return f"rename={dict([best[0]])}"


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return ((name[:start], name[start:]) for start in starts)
