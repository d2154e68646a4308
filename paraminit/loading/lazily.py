"""Load a checkpoint into a lazy model without filling it. `materialize` reads the values later."""

import contextlib
import warnings

from torch import nn

from paraminit import engines, tape
from paraminit._compat.frames import depth_of_caller
from paraminit.loading.load import Load, Mismatch, check_options
from paraminit.loading.rename import Rename
from paraminit.managed.laziness import is_lazy
from paraminit.managed.notes import drop_notes
from paraminit.managed.targets import find_targets
from paraminit.modules.holdings import walk
from paraminit.weights import Weights


def load_lazily(
    model: nn.Module,
    weights: Weights,
    rename: Rename | None,
    on_mismatch: Mismatch,
    strict: bool | None,
    threads: int,
) -> Load:
    """Record the load for lazy tensors, and overwrite the others now. A failure changes nothing."""
    check_options(weights, rename, on_mismatch)
    with contextlib.ExitStack() as undo:
        for engine in engines.ENGINES:
            engine.retie(list(walk(model)), undo)  # `materialize` warns of the ties that are lost
        undo.callback(tape.snapshot(target.local for target in find_targets([model])))
        loading = Load(model, weights, rename, on_mismatch, strict)
        loading.apply(undo, threads)
        loading.watch_state_dicts()
        for problem in loading.warnings:
            warnings.warn(problem, stacklevel=depth_of_caller())
        undo.pop_all()
    loading.commit()
    if not is_lazy(model):  # then `materialize`, which drops the notes, may never be called
        for _, module in walk(model):
            drop_notes(module)
    return loading
