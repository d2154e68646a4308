"""Read an `optimizer.state_dict()` from a `torch.save` file or a distributed checkpoint.

A plain optimizer numbers its parameters. FSDP and `get_optimizer_state_dict` put names in the place
of the numbers, and give each tensor its parameter's whole shape.
"""

from pathlib import Path
from typing import Any

from paraminit.resuming.saved import SavedOptimizer, SavedParameter, as_state, with_values
from paraminit.weights import distributed, nesting
from paraminit.weights.checkpoint import load_error
from paraminit.weights.files import File
from paraminit.weights.safe_unpickle import load_inert

_NOT_SETTINGS = ("params", "param_names")


def in_file(path: Path) -> SavedOptimizer | None:
    """Return the optimizer in a `torch.save` file, or None if it has none.

    The file may be the state dict itself, or contain it beside a model's state dict.
    """
    state_dicts = [
        container
        for _, container in nesting.containers(load_inert(File(path)))
        if _is_optimizer_state(container)
    ]
    if not state_dicts:
        return None
    _check_is_alone(path, len(state_dicts))
    return from_state_dict(str(path), f"the whole tensors in {path.name}", state_dicts[0])


def in_distributed(folder: Path) -> SavedOptimizer | None:
    """Return the optimizer in a distributed checkpoint, or None if it has none."""
    saves = distributed.metadata_files(folder, sorted(path.name for path in folder.iterdir()))
    leaves = distributed.optimizer_leaves(saves[0]) if saves else {}
    homes = {place[: place.index("param_groups")] for place in leaves if "param_groups" in place}
    if not homes:
        return None
    _check_is_alone(folder, len(homes))
    home, nested = homes.pop(), dict[str, Any](state={})
    for place, value in leaves.items():
        if place[: len(home)] == home:
            table = nested
            for part in place[len(home) : -1]:
                table = table.setdefault(part, {})
            table[place[-1]] = value
    groups = nested["param_groups"]
    if isinstance(groups, dict):  # the planner has turned a list's indices into keys
        groups = [groups[number] for number in sorted(groups, key=int)]
    state = {key: nested["state"].get(str(key), {}) for group in groups for key in group["params"]}
    layout = f"the distributed checkpoint {folder.name}"
    return from_state_dict(str(folder), layout, {"state": state, "param_groups": groups})


def from_state_dict(label: str, layout: str, state_dict: dict[str, Any]) -> SavedOptimizer:
    groups, states = state_dict["param_groups"], dict(state_dict["state"])
    parameters = {}
    for number, group in enumerate(groups):
        keys = group["params"]
        is_numbered = all(isinstance(key, int) for key in keys)
        names = group.get("param_names", keys) if is_numbered else keys
        for key, name in zip(keys, names, strict=True):
            parameters[name] = SavedParameter(number, as_state(label, states.pop(key, {})))
    if states:
        raise load_error(
            label,
            f"its optimizer keeps {next(iter(states))!r}, which belongs to no parameter. Resume it "
            "with the code that saved it.",
        )
    return SavedOptimizer(
        label, layout, [settings_of(label, param_group) for param_group in groups], parameters
    )


def settings_of(label: str, group: dict[str, Any]) -> dict[str, Any]:
    return with_values(label, {k: v for k, v in group.items() if k not in _NOT_SETTINGS})


def _is_optimizer_state(value: Any) -> bool:
    return isinstance(value, dict) and "state" in value and "param_groups" in value


def _check_is_alone(path: Path, count: int) -> None:
    if count > 1:
        raise load_error(path, f"it holds {count} optimizers, and nothing says which one is meant.")
