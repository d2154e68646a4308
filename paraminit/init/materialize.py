"""Give values to what this rank owns."""

import logging
import time
import warnings

import torch
from torch import nn

from paraminit import rng, tape
from paraminit.engines import launcher
from paraminit.engines.dtensor import is_dtensor
from paraminit.init import _private
from paraminit.init.holdings import Kind, walk
from paraminit.init.laziness import some_of, unguard
from paraminit.init.parameter import manage
from paraminit.init.patch import record_of
from paraminit.init.report import Report, TensorReport
from paraminit.init.targets import Target, common_device, find_targets

logger = logging.getLogger("paraminit")


def materialize(
    model: nn.Module,
    *,
    device: launcher.DeviceLike | None = None,
    threads: int | None = None,
    strict: bool = False,
) -> Report:
    """Compute this rank's part of every tensor of `model` that has no values yet.

    Parameter objects and ties are kept. If the call fails, the model is as it was.

    Args:
        model: A model from `InitContext(lazy=True)`, sharded or not, or any part of one.
        device: Where tensors go; by default the mesh's device, or else the context's.
        threads: How many threads fill; by default this rank's share of the node's cores.
        strict: Raise, rather than warn, if nothing ever wrote a parameter's values.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"materialize() takes an nn.Module, not {type(model).__name__}.")
    if tape.is_recording():
        raise RuntimeError("materialize() cannot run inside InitContext. Call it after the block.")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads={threads!r} is not a positive integer.")
    resolved = None if device is None else launcher.resolve_device(device)
    return materialize_all([model], device=resolved, threads=threads, strict=strict)


def materialize_all(
    roots: list[nn.Module],
    *,
    device: torch.device | None = None,
    threads: int | None = None,
    strict: bool = False,
) -> Report:
    began = time.perf_counter()
    threads = threads or launcher.default_threads()
    targets = find_targets(roots)
    device = common_device(targets, device)
    if not any(target.is_new for target in targets):
        targets = []

    with tape.replaying(threads) as session:
        staging = _Staging(tape.Staging(session), device)
        entries = [staging.add(target) for target in targets]
    _check_written(entries, strict)

    staging.commit()
    for _, module in (named for root in roots for named in walk(root)):
        _close_record(module)
    report = Report(tuple(entries), rng.kernel_status().name, threads, time.perf_counter() - began)
    if entries and launcher.rank() == 0:
        logger.info(report.summary())
    return report


class _Staging:
    """New memory for each target. The model sees none of it until `commit`."""

    def __init__(self, pending: tape.Staging, device: torch.device | None) -> None:
        self._pending = pending
        self._device = device
        self._parameters: list[torch.Tensor] = []
        self._moves: list[tuple[Target, torch.Tensor]] = []

    def add(self, target: Target) -> TensorReport:
        stays = is_dtensor(target.tensor) or target.kind is Kind.ATTRIBUTE
        device = None if stays else self._device
        if not target.is_pending:
            if device not in (None, target.tensor.device) and not target.tensor.is_meta:
                self._moves.append((target, target.tensor.detach().to(device)))
            return TensorReport.of_real(target)
        origin = tape.History(target.local).origin()
        try:
            findings = self._pending.add(target.local, device)
        except Exception as error:
            raise RuntimeError(
                f"Could not compute {target.name} ({origin.steps}): {error}"
            ) from error
        if isinstance(target.local, nn.Parameter):
            self._parameters.append(target.local)
        return TensorReport.of_computed(target, origin, findings)

    def commit(self) -> None:
        self._pending.commit()
        for parameter in self._parameters:
            manage(parameter)
        for target, moved in self._moves:
            target.tensor.data = moved


def _check_written(entries: list[TensorReport], strict: bool) -> None:
    names = [entry.name for entry in entries if entry.unwritten and entry.kind == "parameter"]
    if not names:
        return
    problem = f"Nothing wrote all the values of {len(names)} parameter(s): {some_of(names, 10)}."
    if strict:
        raise RuntimeError(f"{problem} Initialise them, or pass strict=False to get zeros.")
    warnings.warn(f"{problem} The gaps are filled with zeros.", stacklevel=4)


def _close_record(module: nn.Module) -> None:
    """Carry attributes over to the parameters that sharding made, and let the tape go."""
    unguard(module)
    if (record := record_of(module)) is None:
        return
    for key, original in record.originals.items():
        current = _private.parameters_of(module).get(key)
        if current is not None and current is not original and is_dtensor(current):
            vars(current).update(tape.attributes(original) | vars(current))
            tape.retire(original)
    record.originals, record.tape = {}, None
