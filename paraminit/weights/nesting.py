"""Walk a checkpoint that nests state dicts, and tell the optimizer's part from the model's.

A module's state dict is flat, with dots in its keys. Trainers nest it in dicts and lists, beside
the optimizer's state and their own. So the containers on the way to a tensor say what it belongs
to, and its name does not: a model may well have a layer called `optim`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from paraminit._compat.torch_module import EXTRA_STATE_KEY, versions_in

# The names under which DDP, PEFT, trainers and their checkpoints keep the network that they wrap.
HOLDERS = {"module", "model", "base_model", "state_dict", "model_state_dict", "app", "state"}
# What is added to a name that an earlier key has taken, so that neither value is dropped unseen.
AGAIN = " (again)"
# The keys and indices that lead to a value.
KeyPath: TypeAlias = tuple[str, ...]


def containers(state: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `state` and every dict, list and tuple in it, with its key path. Cycles are cut."""
    stack: list[tuple[KeyPath, Any, tuple[int, ...]]] = [((), state, ())]
    while stack:
        place, container, outer = stack.pop()
        yield place, container
        outer = (*outer, id(container))
        inner = [
            ((*place, key), value, outer)
            for key, value in _items(container)
            if _is_container(key, value) and id(value) not in outer
        ]
        stack += reversed(inner)


def leaves(state: Any) -> dict[KeyPath, Any]:
    """Return the values that are not containers, by key path. Extra state counts as one value."""
    return {
        (*place, key): value
        for place, container in containers(state)
        for key, value in _items(container)
        if not _is_container(key, value)
    }


def versions(state: Any) -> dict[str, Any]:
    """Return the metadata that `state_dict()` saved for load hooks, by the module's prefix."""
    return {
        prefix_of((*place, name) if name else place): noted
        for place, container in containers(state)
        for name, noted in versions_in(container).items()
    }


def prefix_of(place: KeyPath) -> str:
    return "".join(f"{part}." for part in place)


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE_KEY


def of_optimizers(places: Iterable[KeyPath]) -> set[KeyPath]:
    """Return the key paths that belong to an optimizer's state dict.

    Such a dict has the entries `param_groups` and `state`, or keys with these prefixes if torch has
    flattened it. Where `param_groups` was not saved, the layout `state[parameter][name]` shows it.
    """
    places = list(places)
    optimizers = {
        place[:depth]
        for place in places
        for depth, part in enumerate(place)
        if part == "param_groups" or (depth and part.startswith("param_groups."))
    }

    def is_inside(place: KeyPath) -> bool:
        if len(place) > 3 and place[-3] == "state" and place[-2] not in HOLDERS:
            return True
        if () in optimizers and place[0] in ("state", "param_groups"):
            return True
        return any(place[:depth] in optimizers for depth in range(1, len(place)))

    return set(filter(is_inside, places))


def _items(container: Any) -> Iterator[tuple[str, Any]]:
    """Yield a container's items with their keys as text. `0` and `"0"` get different names."""
    names: set[str] = set()
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    for key, value in items:
        name = str(key)
        while name in names:
            name += AGAIN
        names.add(name)
        yield name, value


def _is_container(key: str, value: Any) -> bool:
    is_nested = isinstance(value, Mapping) or type(value) in (list, tuple)
    return is_nested and not is_extra_state(key)
