"""`load`: record a checkpoint as a model's values, at the point where the script loads it."""

import dataclasses
import time

from torch import nn
from torch.optim import Optimizer

from paraminit import tape
from paraminit.base.collector import no_full_collections
from paraminit.context.materialize import materialize
from paraminit.fill.report import Report
from paraminit.loading import Mismatch, Rename, load_lazily
from paraminit.managed.laziness import is_lazy
from paraminit.ranks import launcher
from paraminit.resuming.restore import restore
from paraminit.weights import Weights


@no_full_collections()
def load(
    model: nn.Module,
    weights: Weights,
    *,
    rename: Rename | None = None,
    on_mismatch: Mismatch = "error",
    strict: bool | None = None,
    optimizer: Optimizer | None = None,
) -> Report:
    """Load a checkpoint now, as `load_state_dict` would, and leave lazy tensors lazy.

    Later steps, such as adding DoRA or resizing an embedding, start from the checkpoint's values.
    `load` works inside an `InitContext` block or after it, and before or after sharding.
    `materialize` then reads this rank's part, and checks that all ranks were given the same
    checkpoint. For a model that has all its values, this is `materialize(model, weights=...)`. A
    failed call changes nothing.

    Args:
        model: Any module. Tensors that already have values are overwritten at once.
        weights: A checkpoint file or folder, a Hub model id, a state dict, or a list of these in
            which later ones win. It must stay as it is until the model is materialized.
        rename: A mapping or a function from the checkpoint's names to the model's.
        on_mismatch: For a tensor of another shape: `"error"`, `"init"` to leave it unloaded, or
            `"overlap"` to load the leading corner that both shapes have.
        strict: By default, a whole head or adapter may be new and a whole head may be left out.
            Any other missing or unused tensor is an error, and so are weights that come after a
            step that needed them. With True nothing may differ, and with False anything may.
        optimizer: Also restore this optimizer's state, whatever engine and number of ranks saved
            it. The model must have its values, and all ranks must call. Under DeepSpeed, `model`
            is the engine.

    Returns:
        A report whose `loaded`, `initialized` and `unused` say what matched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load() takes an nn.Module, not {type(model).__name__}.")
    if weights is None:
        raise TypeError("load() takes a file, a folder, a Hub model id or a state dict, not None.")
    if optimizer is not None:
        if rename is not None or on_mismatch != "error":
            raise ValueError(
                "optimizer= resumes the same model, so it takes no rename= or on_mismatch=."
            )
        return restore(model, weights, optimizer, strict)
    if not (tape.is_recording() or is_lazy(model)):
        return materialize(
            model, weights=weights, rename=rename, on_mismatch=on_mismatch, strict=strict
        )
    began, threads = time.perf_counter(), launcher.default_threads()
    loading = load_lazily(model, weights, rename, on_mismatch, strict, threads)
    report = Report((), "none", threads, time.perf_counter() - began)
    return dataclasses.replace(
        report,
        notes=(*loading.warnings, *loading.notes),
        loaded=tuple(loading.loaded),
        initialized=tuple(loading.missing),
        unused=tuple(loading.unused),
    )
