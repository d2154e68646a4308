"""Fill a model that waits for its engine, if it is used before the engine starts."""

import threading

import torch
from torch import nn

from paraminit.managed import laziness, waiting

_one_thread_fills = threading.RLock()  # a model's first use may come from several at once


def fill_if_waiting(module: nn.Module) -> None:
    with _one_thread_fills:
        wait = waiting.wait_of(module)
        if wait is not None and wait.fills_on_use and laziness.is_lazy(module):
            with torch.inference_mode(False):  # the first use may be an evaluation
                wait.tools.fill([module], lambda filler: filler.fill_the_rest(None))


laziness.AT_FIRST_USE.append(lambda module, inputs: fill_if_waiting(module))
