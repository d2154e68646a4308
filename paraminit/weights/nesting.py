"""The structure of a checkpoint that holds more than one state dict.

A module's state dict is flat, with dots in its keys. Trainers nest it in dicts and lists, beside
the optimizer's state and their own. So the containers on the way to a tensor say what it belongs
to, and its name does not: a model may well have a layer called `optim`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from paraminit._compat.torch_module import EXTRA_STATE_KEY, versions_in

# What DDP, PEFT, trainers and their checkpoints call the network that they hold.
HOLDERS = {"module", "model", "base_model", "state_dict", "model_state_dict", "app", "state"}
# The keys and indices that lead to a value.
Place: TypeAlias = tuple[str, ...]


def containers(state: Any) -> Iterator[tuple[Place, Any]]:
    """`state` and every dict, list and tuple in it. One that contains itself comes once."""
    todo: list[tuple[Place, Any, tuple[int, ...]]] = [((), state, ())]
    while todo:
        place, container, outer = todo.pop()
        yield place, container
        outer = (*outer, id(container))
        inner = [
            ((*place, key), value, outer)
            for key, value in _items(container)
            if _is_container(key, value) and id(value) not in outer
        ]
        todo += reversed(inner)


def leaves(state: Any) -> dict[Place, Any]:
    """Every value that is not a container. A module's extra state counts as one value."""
    return {
        (*place, key): value
        for place, container in containers(state)
        for key, value in _items(container)
        if not _is_container(key, value)
    }


def versions(state: Any) -> dict[str, Any]:
    """What `state_dict()` noted about each module for its load hooks, by the module's prefix."""
    return {
        prefix_of((*place, name) if name else place): noted
        for place, container in containers(state)
        for name, noted in versions_in(container).items()
    }


def prefix_of(place: Place) -> str:
    return "".join(f"{part}." for part in place)


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE_KEY


def of_optimizers(places: Iterable[Place]) -> set[Place]:
    """The places that belong to an optimizer's state dict.

    That is a dict with the entries `param_groups` and `state`, or with keys that begin so if torch
    has flattened it. Where `param_groups` was not saved, the layout `state[parameter][name]` tells.
    """
    places = list(places)
    optimizers = {
        place[:depth]
        for place in places
        for depth, part in enumerate(place)
        if part == "param_groups" or (depth and part.startswith("param_groups."))
    }

    def is_inside(place: Place) -> bool:
        if len(place) > 3 and place[-3] == "state" and place[-2] not in HOLDERS:
            return True
        if () in optimizers and place[0] in ("state", "param_groups"):
            return True
        return any(place[:depth] in optimizers for depth in range(1, len(place)))

    return set(filter(is_inside, places))


def _items(container: Any) -> Iterator[tuple[str, Any]]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return ((str(key), value) for key, value in items)


def _is_container(key: str, value: Any) -> bool:
    is_nested = isinstance(value, Mapping) or type(value) in (list, tuple)
    return is_nested and not is_extra_state(key)
