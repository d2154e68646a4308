"""Point optimizers at the parameters that took the place of others."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

Group: TypeAlias = dict[str, Any]


def as_optimizers(optimizers: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    """One optimizer, several or none, as a list."""
    if optimizers is None:
        return []
    found = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in found:
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "state")):
            raise TypeError(f"optimizers= takes optimizers, not a {type(optimizer).__name__}.")
    return found


@contextlib.contextmanager
def repair_optimizers(
    optimizers: list[Optimizer], model: nn.Module, replacements: Mapping[nn.Module, nn.Module]
) -> Iterator[None]:
    """Update `optimizers` after the block, in which `replacements` are put into `model`."""
    if not optimizers:
        yield
        return
    before = set(model.parameters())
    owners = {p: (o, g) for o in optimizers for g in o.param_groups for p in g["params"]}
    successors, strangers = _pair(model, replacements, before, owners)
    yield
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    dropped = before - names.keys()
    for new, neighbour in strangers.items():
        _append(owners[neighbour][1], new, names[new])
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            _succeed(optimizer, group, successors, dropped, names)


def _pair(
    model: nn.Module,
    replacements: Mapping[nn.Module, nn.Module],
    before: set[nn.Parameter],
    owners: Mapping[Tensor, Any],
) -> tuple[dict[Tensor, list[Tensor]], dict[Tensor, Tensor]]:
    """Each old parameter's namesakes, and for each new one without any, an optimized neighbour."""
    successors: dict[Tensor, list[Tensor]] = {}
    strangers: dict[Tensor, Tensor] = {}
    known = set(before)
    for path, old in model.named_modules():
        if old not in replacements:
            continue
        namesakes = dict(old.named_parameters(remove_duplicate=False))
        for name, new in replacements[old].named_parameters():
            if new in known:
                continue
            known.add(new)
            if name in namesakes:
                successors.setdefault(namesakes[name], []).append(new)
            elif new.requires_grad:
                neighbour = _neighbour(model, path, new, owners)
                if neighbour is not None:
                    strangers[new] = neighbour
    return successors, strangers


def _neighbour(
    model: nn.Module, path: str, new: Tensor, owners: Mapping[Tensor, Any]
) -> Tensor | None:
    """The optimized parameter nearest to `path`. Matrices and vectors are often grouped apart."""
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


def _succeed(
    optimizer: Optimizer,
    group: Group,
    successors: Mapping[Tensor, list[Tensor]],
    dropped: set[nn.Parameter],
    names: Mapping[Any, str],
) -> None:
    # Saved optimizer state is matched by position, so a successor takes the very slot.
    slots, extra = [], []
    for index, old in enumerate(group["params"]):
        heirs = list(successors.get(old, []))
        state = optimizer.state.pop(old, {}) if old in dropped else optimizer.state.get(old, {})
        for heir in heirs:
            if state and heir.shape == old.shape:
                optimizer.state[heir] = {k: _inherit(k, v, old, heir) for k, v in state.items()}
        if old not in dropped:
            slots.append((index, old))
        elif heirs:
            slots.append((index, heirs.pop(0)))
        extra += heirs
    # In place, since LBFGS holds on to this list.
    group["params"][:] = [parameter for _, parameter in slots]
    if "param_names" in group:
        group["param_names"] = [group["param_names"][index] for index, _ in slots]
    for heir in extra:
        _append(group, heir, names[heir])


def _inherit(key: str, value: Any, old: Tensor, heir: Tensor) -> Any:
    """A copy of one entry of `old`'s state, with the dtype and device that `heir` needs."""
    if not isinstance(value, Tensor):
        return value
    dtype = heir.dtype if key != "step" and value.dtype == old.dtype else value.dtype
    stays = value.device != old.device or (key == "step" and value.is_cpu)
    return value.to(value.device if stays else heir.device, dtype, copy=True)
