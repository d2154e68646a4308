"""A model that waits for its engine to start, because only then is this rank's part known."""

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
    """Held by the record of each waiting module. `watch` stays entered until none is left.

    Attributes:
        tools: What the engine is to fill the model with.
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
    modules = [named for root in roots for named in walk(root)]
    for _, module in modules:
        if record := record_of(module):
            record.wait = wait
    if wait.fills_on_use:
        for held in registered(modules):
            if tape.is_pending(held.tensor):
                tape.recording(held.tensor).tape.fills_on_use = True


def end(modules: Iterable[nn.Module]) -> None:
    for record in filter(None, map(record_of, modules)):
        record.wait = None


def wait_of(model: nn.Module) -> Wait | None:
    records = (record_of(module) for _, module in walk(model))
    return next((record.wait for record in records if record and record.wait), None)


def fills_on_use(model: nn.Module) -> bool:
    wait = wait_of(model)
    return wait is not None and wait.fills_on_use


_one_thread_fills = threading.RLock()  # a model's first use may come from several at once


def fill_if_waiting(module: nn.Module) -> None:
    with _one_thread_fills:
        wait = wait_of(module)
        if wait is not None and wait.fills_on_use and laziness.is_lazy(module):
            with torch.inference_mode(False):  # the first use may be an evaluation
                wait.tools.fill([module], lambda filler: filler.fill_the_rest(None))


laziness.AT_FIRST_USE.append(lambda module, inputs: fill_if_waiting(module))
