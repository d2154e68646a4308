"""Check that a saved optimizer is the live one's kind, and carry over its groups' settings.

A state dict does not name its optimizer's class, so the kinds are told apart by the names of their
settings. The Adams of torch and of DeepSpeed count as one kind.
"""

from typing import Any

import torch

from paraminit.resuming.saved import OtherJobError, SavedOptimizer
from paraminit.weights.checkpoint import load_error

DEEPSPEED_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")
_ADAMS = ("Adam", "AdamW", *DEEPSPEED_ADAMS)
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq"}
# Settings that turn Adam into another algorithm, with the values to assume if a class lacks them.
_ADAM_VARIANTS = {"amsgrad": False, "maximize": False, "bias_correction": True}
# The settings by which torch's optimizers, and the usual others, differ from each other.
_DISTINGUISHING = {
    "betas",
    "eps",
    "momentum",
    "nesterov",
    "alpha",
    "rho",
    "etas",
    "lambd",
    "lr_decay",
}
_DISTINGUISHING |= {
    "momentum_decay",
    "amsgrad",
    "beta2_decay",
    "ns_steps",
    "max_coeff",
    "decay_rate",
}
_DECOUPLED = "decoupled_weight_decay"
# These say how a step is computed or what is in a group, and stay as the script set them.
_NOT_RESTORED = {"params", "param_names", "name", "moe", "foreach", "fused", "capturable"}
_NOT_RESTORED |= {"differentiable", _DECOUPLED}
# torch's schedulers put these into the groups when they are made, and fail without them.
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# An optimizer of torch cannot step without these, and `load_state_dict` does not fill them in.
_ESSENTIAL = {"betas", "eps", "dampening", "alpha", "rho", "etas", "lambd", "lr_decay"}


def kind_of(optimizer: Any) -> str:
    return type(optimizer).__name__


def is_of_torch(optimizer: Any) -> bool:
    """Return whether the optimizer is one of torch's algorithms, or a subclass of one."""
    homes = {cls.__module__ for cls in type(optimizer).__mro__} - {"torch.optim.optimizer"}
    return any(home.startswith("torch.optim.") for home in homes)


def is_deepspeed_adam(optimizer: Any) -> bool:
    is_of_deepspeed = type(optimizer).__module__.startswith("deepspeed.")
    return is_of_deepspeed and kind_of(optimizer) in DEEPSPEED_ADAMS


def own_settings(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    """Return a live group's settings, with DeepSpeed's `adam_w_mode` under torch's name."""
    settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
    if is_deepspeed_adam(optimizer):
        settings[_DECOUPLED] = bool(optimizer.adam_w_mode)
    return settings


def check_kind(saved: SavedOptimizer, optimizer: Any) -> None:
    """Raise if the saved optimizer is another algorithm than `optimizer`."""
    kind, live_settings = kind_of(optimizer), own_settings(optimizer, optimizer.param_groups[0])
    is_adam = is_deepspeed_adam(optimizer) or (is_of_torch(optimizer) and kind in _ADAMS)
    if saved.kind not in (None, kind, *(_ADAMS if is_adam else ())):
        cause: str | None = f"it is of {saved.kind}"
    elif is_adam:
        cause = _unlike_adam(saved, live_settings)
    else:
        either = {key for group in saved.groups for key in group.keys() ^ live_settings.keys()}
        differing = either & {*_DISTINGUISHING, _DECOUPLED}
        cause = f"only one of them has {', '.join(sorted(differing))}" if differing else None
    if saved.kind is None and _has_own_format(optimizer):
        raise load_error(
            saved.label,
            f"{kind} has a load_state_dict of its own, which may change the state as it reads it. "
            "Load it with that, and save again with paraminit.save.",
        )
    for group in saved.groups:
        if group.get("weight_decay") and _DECOUPLED in group.keys() & live_settings.keys():
            if group[_DECOUPLED] != live_settings[_DECOUPLED]:
                cause = cause or f"it has {_DECOUPLED}={group[_DECOUPLED]}"
    if cause:
        error = load_error(
            saved.label,
            f"its optimizer is not this {kind}: {cause}. Resume with the optimizer that saved it. "
            "To start a new one, leave out optimizer=.",
        )
        lacking = any((live_settings.keys() & _ESSENTIAL) - group.keys() for group in saved.groups)
        raise OtherJobError(*error.args) if lacking and is_of_torch(optimizer) else error


def _has_own_format(optimizer: Any) -> bool:
    """Return whether `load_state_dict` is overridden in an unknown way.

    The override of bitsandbytes is known: see `saved.unnested`.
    """
    home = type(optimizer).load_state_dict.__module__
    return not home.startswith(("torch.optim.", "bitsandbytes."))


def _unlike_adam(saved: SavedOptimizer, live_settings: dict[str, Any]) -> str | None:
    """Return how the saved optimizer differs from the live Adam, or None if it does not."""
    for parameter in saved.parameters.values():
        if parameter.state and parameter.state.keys() - {"max_exp_avg_sq"} != _ADAM_STATE:
            return f"its state is {', '.join(parameter.state)}"
    for group in filter(None, saved.groups):
        if group.keys() & _DISTINGUISHING - {"amsgrad"} != {"betas", "eps"}:
            return f"its settings are {', '.join(group)}"
        if not group.keys() & {"amsgrad", "bias_correction"}:  # such as RAdam
            return f"its settings are {', '.join(group)}"
        for key, usual in _ADAM_VARIANTS.items():
            if group.get(key, usual) != live_settings.get(key, usual):
                return f"it has {key}={group.get(key, usual)}"
    return None


def carried_over(saved_groups: list[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings on which all `saved_groups` agree, and the names of the others."""
    first, *others = saved_groups
    keys = [key for key in first if key not in _NOT_RESTORED]
    differing = [k for k in keys if any(k not in o or not is_same(o[k], first[k]) for o in others)]
    return {key: first[key] for key in keys if key not in differing}, differing


def restores_all(optimizer: Any, group: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Return whether the group will have exactly the saved settings, as after a stock load."""
    live_settings = own_settings(optimizer, group)
    retained = live_settings.keys() & {*optimizer.defaults, *_OF_SCHEDULERS, *_NOT_RESTORED}
    not_restored = saved.keys() & _NOT_RESTORED
    return retained <= saved.keys() and all(
        key in live_settings and live_settings[key] == saved[key] for key in not_restored
    )


def added_since(optimizer: Any, group: dict[str, Any], saved: list[dict[str, Any]]) -> list[str]:
    """Return the group's keys that the saved groups lack, such as a count that `step` adds."""
    if not all(saved):  # an elastic checkpoint of DeepSpeed has no settings
        return []
    known = {*optimizer.defaults, *_NOT_RESTORED, *_OF_SCHEDULERS}.union(*saved)
    return [key for key in group if key not in known]


def put_settings(group: dict[str, Any], settings: dict[str, Any]) -> None:
    """Write `settings` into `group`. A setting that is a tensor is updated in place."""
    for key, value in settings.items():
        if isinstance(group.get(key), torch.Tensor):  # a CUDA graph or a scheduler refers to it
            group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
        elif key in group and isinstance(value, torch.Tensor) and not value.ndim:
            group[key] = value.item()
        else:
            group[key] = value


def is_same(first: Any, second: Any) -> bool:
    """Compare two settings by value, treating tensors, tuples and lists alike."""
    return _plain(first) == _plain(second)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
