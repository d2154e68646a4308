"""Work with an accelerator's generators without starting the accelerator.

torch starts a backend such as CUDA at its first use, and queues calls such as seeding until then.
`kind` is a device type, such as "cuda".
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


def has_started(kind: str) -> bool:
    """Return whether the backend has started. That is always so if it does not start lazily."""
    module = torch.get_device_module(kind)
    return not hasattr(module, "_lazy_call") or module.is_initialized()


def on_start(kind: str, call: Callable[[], object]) -> None:
    """Run `call` when the accelerator starts, before the work that starts it.

    If the accelerator has started already, run `call` now.
    """
    if has_started(kind):
        call()
    else:
        torch.get_device_module(kind)._lazy_call(call)


def generators(kind: str) -> tuple[torch.Generator, ...]:
    """Return each device's default generator, or none before the accelerator has started.

    Using these generators touches no device.
    """
    return tuple(getattr(torch.get_device_module(kind), "default_generators", ()))


def seed_of(state: bytes) -> int:
    """Return the seed in an accelerator generator's state, which is a seed and then an offset."""
    return int.from_bytes(state[:8], "little")


@contextlib.contextmanager
def forked_generators(kind: str) -> Iterator[None]:
    """Restore all devices' generators after the `with` block.

    Unlike `fork_rng`, this does not start the accelerator.
    """
    module = torch.get_device_module(kind)
    seeds: Any = None if has_started(kind) else copy.copy(module._lazy_seed_tracker)
    states: list[torch.Tensor] = []
    on_start(kind, lambda: states.extend(g.get_state() for g in generators(kind)))
    try:
        yield
    finally:
        for generator, state in zip(generators(kind), states, strict=False):
            generator.set_state(state)
        if not has_started(kind):
            module._lazy_seed_tracker = seeds
        # The `with` block started the accelerator, with its own seeds in place of those that were
        # queued before.
        elif seeds:
            for seed, _ in filter(None, seeds.get_calls()):
                seed()
