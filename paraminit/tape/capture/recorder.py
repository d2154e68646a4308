"""`record`: the context manager in which new tensors are placeholders."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from paraminit import rng
from paraminit._compat import torch_ops, torch_trace
from paraminit.base import interrupts
from paraminit.base.patches import Patch, SharedPatches
from paraminit.tape.capture import torch_patches
from paraminit.tape.capture.dispatch import dispatch, record_cut
from paraminit.tape.current import current_block
from paraminit.tape.replay.caches import Memo
from paraminit.tape.rules.operation import traits
from paraminit.tape.tensor.cell import Tape
from paraminit.tape.tensor.parameters import parameter_subclasses
from paraminit.tape.tensor.placeholder import Placeholder

# Operators reach `dispatch` in two ways: through the dispatch mode below while recording, and
# otherwise through `Placeholder.__torch_dispatch__`.
Placeholder._dispatch = dispatch
Placeholder._record_cut = record_cut
Placeholder._parameter_subclasses = parameter_subclasses


class _Recorder(torch_ops.DispatchMode):
    """The dispatch mode that decomposes composite operators, and sends the rest to `dispatch`."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.at_first_draw: rng.Position | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled functions would run uncompiled, and might draw and round differently.
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interrupts.check()
        if isinstance(op, torch_ops.HigherOrderOperator):
            return torch_patches.run_on_real_tensors(op, args, kwargs or {})
        if traits(op).is_composite:
            with self:
                return torch_ops.decompose(op, args, kwargs or {})
        if self.at_first_draw is None and traits(op).is_random:
            self.at_first_draw = rng.Position.of(torch.default_generator)
        block = None if current_block.in_compiled_call else self.tape
        return dispatch(op, types, args, kwargs or {}, block)


@contextlib.contextmanager
def record() -> Iterator[Tape]:
    """Make the tensors that this thread creates placeholders, and yield their tape.

    Afterwards, a placeholder is filled at its first use, unless it belongs to a lazy model
    (`keep_lazy`) or was computed from a tensor that does.
    """
    tape = Tape(is_open=True, memo=Memo(), entry=rng.Position.of(torch.default_generator))
    was_recording, current_block.is_recording = is_recording(), True
    try:
        with parameter_subclasses, _hooks, _Recorder(tape) as recorder:
            yield tape
        # If the code seeded the generator once, before its first draw, treat that as a seed that
        # was set just before the recording began.
        first = recorder.at_first_draw
        if first and tape.entry and tape.entry.seed != first.seed == torch.initial_seed():
            tape.entry = first
    finally:
        current_block.is_recording = was_recording
        current_block.in_compiled_call = False  # an interrupt may have skipped its reset
        tape.is_open, tape.memo = False, None


def _patches() -> Iterator[Patch]:
    for op in torch_ops.MODE_DEPENDENT:
        torch_ops.keep_in_one_piece(op, _reaches_the_tape)
    for cls in (_Recorder, Placeholder):
        torch_trace.never_compile(cls.__torch_dispatch__)
    yield from torch_patches.patches(is_recording)


_hooks = SharedPatches(_patches)


def _reaches_the_tape(tensors: list[torch.Tensor]) -> bool:
    return is_recording() or any(isinstance(tensor, Placeholder) for tensor in tensors)


def is_recording() -> bool:
    return current_block.is_recording
