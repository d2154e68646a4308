"""Update optimizers when modules, and so their parameters, are replaced."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

Group: TypeAlias = dict[str, Any]


def as_optimizers(optimizers: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    """Return one optimizer, several or none as a list, after checking their types."""
    if optimizers is None:
        return []
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "state")):
            raise TypeError(f"optimizers= takes optimizers, not a {type(optimizer).__name__}.")
    return listed


@contextlib.contextmanager
def repair_optimizers(
    optimizers: list[Optimizer], model: nn.Module, replacements: Mapping[nn.Module, nn.Module]
) -> Iterator[None]:
    """Update `optimizers` after the `with` block, which puts `replacements` into `model`."""
    if not optimizers:
        yield
        return
    before = set(model.parameters())
    owners = {p: (o, g) for o in optimizers for g in o.param_groups for p in g["params"]}
    replaced_by, added = _match_parameters(model, replacements, before, owners)
    yield
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    dropped = before - names.keys()
    for new, neighbour in added.items():
        _append(owners[neighbour][1], new, names[new])
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            _update_group(optimizer, group, replaced_by, dropped, names)


def _match_parameters(
    model: nn.Module,
    replacements: Mapping[nn.Module, nn.Module],
    before: set[nn.Parameter],
    owners: Mapping[Tensor, Any],
) -> tuple[dict[Tensor, list[Tensor]], dict[Tensor, Tensor]]:
    """Work out where each new parameter belongs in the optimizers, and return two maps.

    The first maps an old parameter to the new parameters of the same name. The second maps each
    other trainable new parameter to an optimized neighbour, whose group it will join.
    """
    replaced_by: dict[Tensor, list[Tensor]] = {}
    added: dict[Tensor, Tensor] = {}
    known = set(before)
    for path, old in model.named_modules():
        if old not in replacements:
            continue
        old_by_name = dict(old.named_parameters(remove_duplicate=False))
        for name, new in replacements[old].named_parameters():
            if new in known:
                continue
            known.add(new)
            if name in old_by_name:
                replaced_by.setdefault(old_by_name[name], []).append(new)
            elif new.requires_grad:
                neighbour = _neighbour(model, path, new, owners)
                if neighbour is not None:
                    added[new] = neighbour
    return replaced_by, added


def _neighbour(
    model: nn.Module, path: str, new: Tensor, owners: Mapping[Tensor, Any]
) -> Tensor | None:
    """Return the optimized parameter nearest to the module at `path`, or None.

    A matrix prefers a matrix and a vector a vector, since the two are often in separate groups.
    """
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        module = model.get_submodule(".".join(parts[:depth]))
        if nearby := [p for p in module.parameters() if p in owners]:
            return min(nearby, key=lambda p: (p.ndim > 1) != (new.ndim > 1))
    return None


def _append(group: Group, parameter: Tensor, name: str) -> None:
    group["params"].append(parameter)
    if "param_names" in group:
        group["param_names"].append(name)


def _update_group(
    optimizer: Optimizer,
    group: Group,
    replaced_by: Mapping[Tensor, list[Tensor]],
    dropped: set[nn.Parameter],
    names: Mapping[Any, str],
) -> None:
    """Swap the new parameters into one group, with copies of the old parameters' state."""
    # Saved optimizer state is matched by position, so a new parameter takes the old one's index.
    kept, extra = [], []
    for index, old in enumerate(group["params"]):
        new_ones = list(replaced_by.get(old, []))
        state = optimizer.state.pop(old, {}) if old in dropped else optimizer.state.get(old, {})
        for new in new_ones:
            if state and new.shape == old.shape:
                optimizer.state[new] = {k: _copy_state(k, v, old, new) for k, v in state.items()}
        if old not in dropped:
            kept.append((index, old))
        elif new_ones:
            kept.append((index, new_ones.pop(0)))
        extra += new_ones
    # Change the list in place, since LBFGS keeps a reference to it.
    group["params"][:] = [parameter for _, parameter in kept]
    if "param_names" in group:
        group["param_names"] = [group["param_names"][index] for index, _ in kept]
    for new in extra:
        _append(group, new, names[new])


def _copy_state(key: str, value: Any, old: Tensor, new: Tensor) -> Any:
    """Copy one entry of `old`'s optimizer state, with the dtype and device that `new` needs."""
    if not isinstance(value, Tensor):
        return value
    dtype = new.dtype if key != "step" and value.dtype == old.dtype else value.dtype
    stays = value.device != old.device or (key == "step" and value.is_cpu)
    return value.to(value.device if stays else new.device, dtype, copy=True)
