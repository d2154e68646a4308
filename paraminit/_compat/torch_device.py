"""An accelerator that has not started yet, and the calls that torch queues until it does."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


def has_started(kind: str) -> bool:
    """A backend that does not start lazily always has."""
    module = torch.get_device_module(kind)
    return not hasattr(module, "_lazy_call") or module.is_initialized()


def on_start(kind: str, call: Callable[[], object]) -> None:
    """Run `call` when the accelerator starts, ahead of whatever starts it. Or now, if it has."""
    if has_started(kind):
        call()
    else:
        torch.get_device_module(kind)._lazy_call(call)


def generators(kind: str) -> tuple[torch.Generator, ...]:
    """One for each device, once the accelerator has started. Using them touches no device."""
    return tuple(getattr(torch.get_device_module(kind), "default_generators", ()))


def seed_of(state: bytes) -> int:
    """The state of an accelerator's generator is its seed, and then its offset."""
    return int.from_bytes(state[:8], "little")


@contextlib.contextmanager
def forked_generators(kind: str) -> Iterator[None]:
    """Like `fork_rng` for all devices, which would start the accelerator."""
    module = torch.get_device_module(kind)
    seeds: Any = None if has_started(kind) else copy.copy(module._lazy_seed_tracker)
    states: list[torch.Tensor] = []
    on_start(kind, lambda: states.extend(each.get_state() for each in generators(kind)))
    try:
        yield
    finally:
        for generator, state in zip(generators(kind), states, strict=False):
            generator.set_state(state)
        if not has_started(kind):
            module._lazy_seed_tracker = seeds
        elif seeds:  # the block started it, with its own seeds in place of those queued before
            for seed, _ in filter(None, seeds.get_calls()):
                seed()
