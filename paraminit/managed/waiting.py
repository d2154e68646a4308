"""Keep a model lazy until its engine starts, because only then is this rank's shard known.

Only DeepSpeed needs this: see `wait_for_engine` in engines/deepspeed/start.py. `begin` gives each
module's record a shared `Wait`. While the `Wait` exists, patches watch for the engine's start.
`end` removes the `Wait`. If the model runs before that, `fill_if_waiting` may fill the model whole.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit.managed import laziness
from paraminit.managed.record import record_of
from paraminit.modules.holdings import registered, walk


class Wait:
    """The state that all waiting modules of a model share through their records.

    The context manager `watch` stays entered until no record refers to this object.

    Attributes:
        tools: The functions with which the engine will fill the model.
        fills_on_use: Whether a module that runs before the engine starts gets all of its values.
    """

    def __init__(
        self, watch: contextlib.AbstractContextManager[None], tools: Any, *, fills_on_use: bool
    ) -> None:
        self.tools, self.fills_on_use = tools, fills_on_use
        stack = contextlib.ExitStack()
        stack.enter_context(watch)
        weakref.finalize(self, stack.close)


def begin(roots: Iterable[nn.Module], wait: Wait) -> None:
    """Mark all managed modules under `roots` as waiting for their engine."""
    modules = [named for root in roots for named in walk(root)]
    for _, module in modules:
        if record := record_of(module):
            record.wait = wait
    if wait.fills_on_use:
        for holding in registered(modules):
            if tape.is_pending(holding.tensor):
                tape.source_of(holding.tensor).tape.fills_on_use = True


def end(modules: Iterable[nn.Module]) -> None:
    """Mark `modules` as no longer waiting."""
    for record in filter(None, map(record_of, modules)):
        record.wait = None


def wait_of(model: nn.Module) -> Wait | None:
    """Return the `Wait` of the first waiting module in `model`, or None."""
    records = (record_of(module) for _, module in walk(model))
    return next((record.wait for record in records if record and record.wait), None)


def fills_on_use(model: nn.Module) -> bool:
    """Return whether `model` is waiting, and would be filled if it ran before its engine starts."""
    wait = wait_of(model)
    return wait is not None and wait.fills_on_use


_one_thread_fills = threading.RLock()  # a model's first use may come from several threads


def fill_if_waiting(module: nn.Module) -> None:
    """Fill `module` whole on this rank, if it is lazy and its `Wait` allows that."""
    with _one_thread_fills:
        wait = wait_of(module)
        if wait is not None and wait.fills_on_use and laziness.is_lazy(module):
            with torch.inference_mode(False):  # the first use may be an evaluation
                wait.tools.fill([module], lambda filler: filler.fill_the_rest(None))


laziness.AT_FIRST_USE.append(lambda module, inputs: fill_if_waiting(module))
