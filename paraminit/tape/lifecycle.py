"""What the owner of placeholders does with them: keep them lazy, move them, fill them."""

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

# In elements. A smaller tensor is computed about as quickly as its recording is compared.
_MIN_COPIED = 1 << 14


def from_source(
    source: Source, device: torch.device | str = CPU, *, block: Tape | None = None
) -> Placeholder:
    """A placeholder for the values of `source`, which is read by region when they are needed.

    With `block` it is like any tensor made there: it stays lazy afterwards only as part of a model.
    """
    tapes = [part.tape for part in source.inputs if isinstance(part, Recording)]
    state = CellState.TEMPORARY if block else CellState.IN_MODEL
    cell = Cell(External(source), block or (tapes or [Tape()])[0], torch.device(device), state)
    cell.on_host = True
    return make_placeholder(cell, View.contiguous(source.shape))


def supply(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a placeholder the flat host `values` that it would compute, so that it need not."""
    assert isinstance(tensor, Placeholder)
    view, source = coalesce(tensor._view, View.contiguous(tensor.shape))
    cell = tensor._cell
    cell.node = Write(cell.node, view, None, (Ref(Literal(values), source),))


def misalign(tensor: Placeholder, address: int) -> Placeholder:
    """Have operators see the placeholder's memory aligned as if it began at `address`."""
    elements, rest = divmod(address % ALIGNMENT, tensor.dtype.itemsize)
    tensor._cell.misalignment = 0 if rest else elements
    return tensor


def keep_lazy(tensor: torch.Tensor) -> None:
    """Keep a placeholder lazy after its block has ended."""
    if is_pending(tensor):
        _cell(tensor).state = CellState.IN_MODEL
    else:
        settle(tensor, "")  # another view of its storage may have filled it


def is_in_lazy_model(tensor: torch.Tensor) -> bool:
    """Whether a placeholder shows a storage of a lazy model, and not a result computed from one."""
    return is_pending(tensor) and _cell(tensor).state is CellState.IN_MODEL


def fill_early_on_host(tensor: torch.Tensor) -> None:
    """If code needs the memory of this placeholder or of a copy of it, keep that off the GPU."""
    _cell(tensor).fills_early_on_host = True


def retire(tensor: torch.Tensor) -> None:
    """Mark a parameter that sharding replaced, so that an optimizer holding it raises."""
    if is_pending(tensor):
        cell = _cell(tensor)
        cell.state, cell.parent, cell.is_replaced = CellState.TEMPORARY, None, True


def was_sharded(tensor: torch.Tensor) -> bool:
    """Whether torch.distributed has cut shards from this placeholder's storage."""
    return is_pending(tensor) and _cell(tensor).is_sharded


def is_bound(tensor: torch.Tensor) -> bool:
    """Whether a placeholder will live on an accelerator, though operators give the CPU's values."""
    return is_pending(tensor) and _cell(tensor).on_host and _cell(tensor).device.type != "cpu"


def destined_for(
    tensor: torch.Tensor, device: torch.device, moved: dict[Cell, Cell] | None = None
) -> Placeholder:
    """A copy that will live on `device`, where later operators give the values that they did.

    Tensors that share a storage go on sharing one if they are given the same `moved`.
    """
    assert isinstance(tensor, Placeholder)
    moved = {} if moved is None else moved
    if tensor._cell not in moved:
        cell = moved[tensor._cell] = copy.copy(tensor._cell)
        cell.device, cell.on_host = device, cell.on_host or device == CPU
    return make_placeholder(moved[tensor._cell], tensor._view)


def follow_move(alias: torch.Tensor, moved: dict[Cell, Cell]) -> None:
    """If the storage that `alias` shows is among the `moved`, take it along, as the same object."""
    if is_pending(alias) and (cell := moved.get(_cell(alias))):
        alias.data = destined_for(alias, cell.device, moved)


def real_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    return tensor.real_class if isinstance(tensor, Placeholder) else type(tensor)


def set_real_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> None:
    """Change the class that a tensor has, or will have once it is filled."""
    tensor.__class__ = placeholder_class(cls) if isinstance(tensor, Placeholder) else cls
    torch_tensor.forget_parameter_flag(tensor)


def storage_of(tensor: torch.Tensor) -> tuple[object, int]:
    """An identity for the storage that a placeholder shows or was cut from, and its size."""
    cell = _cell(tensor)
    while cell.whole is not None and cell.parent is not None:
        cell = cell.parent
    return cell.moved_from or cell, (_cell(tensor).whole or cell.node).numel


def snapshot(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """A function that forgets how these placeholders are written, moved or cut from now on."""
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
    """Computes placeholders' values into new memory. Nothing changes until `commit`.

    That must follow the end of the session, at which a device's memory has all its values.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cells: dict[Cell, tuple[torch.Tensor, Findings]] = {}
        self._tensors: list[torch.Tensor] = []
        self._by_formula: dict[Hashable, tuple[torch.Tensor, Findings]] = {}

    def add(self, tensor: torch.Tensor, device: torch.device | None = None) -> Findings:
        """Tensors that share a storage go on sharing it."""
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
        """A table that each layer makes for itself, such as RoPE's, is computed once and copied."""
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
        for cell, (memory, _) in self._cells.items():
            cell.install(memory)
        for tensor in self._tensors:
            settle(tensor, "")


def _costly_formula(tensor: Placeholder) -> Hashable | None:
    cell = tensor._cell
    if cell.whole or cell.is_page_locked or cell.node.is_random or cell.node.numel < _MIN_COPIED:
        return None
    history = History(tensor)
    return history.formula() if history.results() else None


def _shows_blank(tensor: Placeholder) -> bool:
    tasks = Planner({}).program((ref_of(tensor),)).values() if tensor._view.numel else ()
    return any(isinstance(segment.node, Blank) for task in tasks for segment in task)


def _cell(tensor: torch.Tensor) -> Cell:
    assert isinstance(tensor, Placeholder)
    return tensor._cell
