"""The operations on placeholders that other folders use: keep them lazy, move and fill them."""

import copy
from collections.abc import Callable, Hashable, Iterable

import torch

from paraminit._compat import torch_ops, torch_tensor
from paraminit.base.source import Source
from paraminit.base.views import View, coalesce
from paraminit.tape.graph import Blank, External, Literal, Ref, Write
from paraminit.tape.history import History, Recording
from paraminit.tape.replay.memory import ALIGNMENT, allocate_host
from paraminit.tape.replay.planning import Planner
from paraminit.tape.replay.session import Findings, Session
from paraminit.tape.tensor.cell import CPU, Cell, CellState, Tape
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    is_pending,
    make_placeholder,
    placeholder_class,
    ref_of,
    settle,
)

# Equal tensors of at least this many elements are computed once and copied. For a smaller tensor,
# comparing the recordings takes about as long as computing it.
_MIN_COPIED = 1 << 14


def from_source(
    source: Source, device: torch.device | str = CPU, *, block: Tape | None = None
) -> Placeholder:
    """Return a placeholder for the values of `source`, which is read by region when needed.

    With `block`, the placeholder behaves like any tensor made in that `InitContext` block: it stays
    lazy afterwards only as part of a model.
    """
    tapes = [part.tape for part in source.inputs if isinstance(part, Recording)]
    state = CellState.TEMPORARY if block else CellState.IN_MODEL
    cell = Cell(External(source), block or (tapes or [Tape()])[0], torch.device(device), state)
    cell.needs_cpu_values = True
    return make_placeholder(cell, View.contiguous(source.shape))


def set_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a placeholder its values as a flat host tensor, so that it need not compute them."""
    assert isinstance(tensor, Placeholder)
    view, source = coalesce(tensor._view, View.contiguous(tensor.shape))
    cell = tensor._cell
    cell.node = Write(cell.node, view, None, (Ref(Literal(values), source),))


def misalign(tensor: Placeholder, address: int) -> Placeholder:
    """Make operators see the placeholder's memory aligned as if it began at `address`."""
    elements, rest = divmod(address % ALIGNMENT, tensor.dtype.itemsize)
    tensor._cell.misalignment = 0 if rest else elements
    return tensor


def keep_lazy(tensor: torch.Tensor) -> None:
    """Keep a placeholder lazy after its `InitContext` block has ended."""
    if is_pending(tensor):
        _cell(tensor).state = CellState.IN_MODEL
    else:
        settle(tensor, "")  # another view of its storage may have filled it


def is_in_lazy_model(tensor: torch.Tensor) -> bool:
    """Return whether a placeholder views a lazy model's storage, and not a result of it."""
    return is_pending(tensor) and _cell(tensor).state is CellState.IN_MODEL


def fill_early_on_host(tensor: torch.Tensor) -> None:
    """Make an early fill of this placeholder, or of a copy of it, use host memory."""
    _cell(tensor).fills_early_on_host = True


def mark_replaced(tensor: torch.Tensor) -> None:
    """Mark a parameter that sharding replaced, so that an optimizer that still uses it raises."""
    if is_pending(tensor):
        cell = _cell(tensor)
        cell.state, cell.parent, cell.is_replaced = CellState.TEMPORARY, None, True


def was_sharded(tensor: torch.Tensor) -> bool:
    """Return whether torch.distributed has cut shards from this placeholder's storage."""
    return is_pending(tensor) and _cell(tensor).is_sharded


def is_bound(tensor: torch.Tensor) -> bool:
    """Return whether a placeholder will be filled on an accelerator, with the CPU's values."""
    if not is_pending(tensor):
        return False
    cell = _cell(tensor)
    return cell.needs_cpu_values and cell.device.type != "cpu"


def bound_copy(
    tensor: torch.Tensor, device: torch.device, moved: dict[Cell, Cell] | None = None
) -> Placeholder:
    """Return a copy of a placeholder that is bound to `device`.

    The move does not change the values that later operators give. `moved` maps old cells to new
    cells: tensors that share a storage go on sharing it if they are given the same dict.
    """
    assert isinstance(tensor, Placeholder)
    moved = {} if moved is None else moved
    if tensor._cell not in moved:
        cell = moved[tensor._cell] = copy.copy(tensor._cell)
        cell.device, cell.needs_cpu_values = device, cell.needs_cpu_values or device == CPU
    return make_placeholder(moved[tensor._cell], tensor._view)


def follow_move(alias: torch.Tensor, moved: dict[Cell, Cell]) -> None:
    """Move `alias` in place to its storage's new cell, if that storage is in `moved`."""
    if is_pending(alias) and (cell := moved.get(_cell(alias))):
        alias.data = bound_copy(alias, cell.device, moved)


def real_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """Return the class that a tensor has, or will have once it is filled."""
    return tensor.real_class if isinstance(tensor, Placeholder) else type(tensor)


def set_real_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> None:
    """Change the class that a tensor has, or will have once it is filled."""
    tensor.__class__ = placeholder_class(cls) if isinstance(tensor, Placeholder) else cls
    torch_tensor.forget_parameter_flag(tensor)


def storage_of(tensor: torch.Tensor) -> tuple[object, int]:
    """Return a key for the storage that a placeholder views or was cut from, and its numel."""
    cell = _cell(tensor)
    while cell.whole is not None and cell.parent is not None:
        cell = cell.parent
    return cell.moved_from or cell, (_cell(tensor).whole or cell.node).numel


def snapshot(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Return a function that rolls back later writes, moves and sharding of these placeholders."""
    saved = [
        (tensor, tensor._view, cell, cell.node, cell.is_sharded)
        for tensor in tensors
        if isinstance(tensor, Placeholder) and (cell := tensor._cell).state is not CellState.FILLED
    ]

    def restore() -> None:
        for tensor, view, cell, node, is_sharded in saved:
            if cell.state is not CellState.FILLED and is_pending(tensor):
                cell.node, cell.is_sharded = node, is_sharded
                if tensor._cell is not cell:
                    tensor.data = make_placeholder(cell, view)

    return restore


class Staging:
    """Computes placeholders' values into new memory. The placeholders change only at `commit`.

    Call `commit` after the session has ended, since uploads to a device may run until then.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cells: dict[Cell, tuple[torch.Tensor, Findings]] = {}
        self._tensors: list[torch.Tensor] = []
        self._by_formula: dict[Hashable, tuple[torch.Tensor, Findings]] = {}

    def add(self, tensor: torch.Tensor, device: torch.device | None = None) -> Findings:
        """Compute the storage of `tensor`, once for all its views, and return its `Findings`."""
        assert isinstance(tensor, Placeholder)
        cell = tensor._cell
        if cell not in self._cells:
            self._cells[cell] = self._compute(tensor, device or cell.device)
        self._tensors.append(tensor)
        _, findings = self._cells[cell]
        if findings.unwritten and tensor._view.numel < cell.node.numel:
            return Findings(findings.slow_paths, _shows_blank(tensor))
        return findings

    def _compute(self, tensor: Placeholder, device: torch.device) -> tuple[torch.Tensor, Findings]:
        """Return new memory with the values of the tensor's storage, and the replay's findings.

        A table that each layer makes for itself, such as RoPE's, is computed once and copied.
        """
        formula = _costly_formula(tensor)
        if formula is None or (formula, device) not in self._by_formula:
            made = tensor._cell.compute(device, defer=True), self._session.take_findings()
            return made if formula is None else self._by_formula.setdefault((formula, device), made)
        first, findings = self._by_formula[formula, device]
        with torch_ops.plain_torch():
            if first.is_cpu:
                return allocate_host(View.of(first), first.dtype).copy_(first), findings
            self._session.upload.flush()
            return first.clone(), findings

    def commit(self) -> None:
        """Turn every added placeholder into an ordinary tensor on its new memory."""
        for cell, (memory, _) in self._cells.items():
            cell.install(memory)
        for tensor in self._tensors:
            settle(tensor, "")


def _costly_formula(tensor: Placeholder) -> Hashable | None:
    """Return the tensor's `History.formula` if copying an equal tensor would pay, or else None."""
    cell = tensor._cell
    if cell.whole or cell.is_page_locked or cell.node.is_random or cell.node.numel < _MIN_COPIED:
        return None
    history = History(tensor)
    return history.formula() if history.results() else None


def _shows_blank(tensor: Placeholder) -> bool:
    """Return whether the elements that this tensor views depend on unwritten memory."""
    tasks = Planner({}).program((ref_of(tensor),)).values() if tensor._view.numel else ()
    return any(isinstance(segment.node, Blank) for task in tasks for segment in task)


def _cell(tensor: torch.Tensor) -> Cell:
    assert isinstance(tensor, Placeholder)
    return tensor._cell
