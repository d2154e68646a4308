"""`Operation`, one intercepted operator call, and the helpers with which rules record it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from paraminit._compat import torch_ops
from paraminit._compat.frames import Site
from paraminit.base.views import View, coalesce, overlaps
from paraminit.tape.graph import Blank, Invocation, Literal, Ref, TensorIndex, Write
from paraminit.tape.tensor import sharding
from paraminit.tape.tensor.cell import CPU, Cell, CellState, Tape
from paraminit.tape.tensor.early_fills import why_early
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    is_pending,
    make_placeholder,
    ref_of,
    tensors_in,
)

# These operators update their running statistics, though their schemas do not say so.
_UNDECLARED_WRITES = {"native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# A schema gives the defaults of these arguments as integers, which no function accepts.
_ENUMS = {"dtype", "layout", "memory_format"}


class CannotDefer(Exception):
    """The operation has to run now, on real memory."""


class Traits(NamedTuple):
    """The facts about an operator that its schema and tags give. `written` names arguments."""

    name: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    tensor_arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    is_random: bool
    is_collective: bool
    is_composite: bool
    writes_only_out: bool
    reads_storage: bool  # it may read outside its arguments' views, like `as_strided_copy`


@functools.cache
def traits(op: torch_ops.Op) -> Traits:
    schema = torch_ops.schema(op)
    name = schema.name.partition("::")[2]
    written = [*torch_ops.written_names(op)]
    if name in _UNDECLARED_WRITES:
        written += ["running_mean", "running_var"]
    returns_view = any(out.alias_info and not out.alias_info.is_write for out in schema.returns)
    arguments = tuple(arg.name for arg in schema.arguments)
    return Traits(
        name,
        arguments,
        {arg.name: arg.default_value for arg in schema.arguments if arg.name not in _ENUMS},
        tuple(arg.name for arg in schema.arguments if "Tensor" in str(arg.type)),
        tuple(written),
        returns_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags,
        torch.Tag.nondeterministic_seeded in op.tags or "generator" in arguments,
        "c10d" in op.namespace,
        torch_ops.is_composite(op) and op not in torch_ops.MODE_DEPENDENT,
        all(arg.is_out for arg in schema.arguments if arg.name in written),
        "storage_offset" in arguments,
    )


class Operation:
    """One call of an operator, with its arguments accessible by name.

    `tensors` are all the tensor arguments, `written` the tensors that the operator writes, and
    `placeholders` the tensors that are placeholders. `block` is the tape that this thread is
    recording on, if any.
    """

    def __init__(
        self, op: torch_ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any], block: Tape | None
    ) -> None:
        self.traits = traits(op)
        if self.traits.is_random and "generator" in (names := self.traits.arguments[: len(args)]):
            at = names.index("generator")  # a replay passes its own generator, by keyword
            args, kwargs = args[:at], dict(zip(names[at:], args[at:], strict=True), **kwargs)
        self.op, self.args, self.kwargs, self.block = op, args, kwargs, block
        self._named = {**self.traits.defaults}
        self._named.update(zip(self.traits.arguments, args, strict=False), **kwargs)
        self.tensors = tensors_in(map(self._named.get, self.traits.tensor_arguments))
        self.written = tensors_in(map(self._named.get, self.traits.written))
        self.placeholders = [tensor for tensor in self.tensors if isinstance(tensor, Placeholder)]
        self._device: torch.device | None = None

    def __getitem__(self, name: str) -> Any:
        """Return an argument by name, or None if the operator has no such argument."""
        return self._named.get(name)

    @property
    def tape(self) -> Tape:
        return self.block or self.placeholders[0]._cell.tape

    @property
    def written_indices(self) -> tuple[int, ...]:
        """The indices in `self.tensors` that are written. A tensor may be input and output."""
        named = [*zip(self.traits.arguments, self.args, strict=False), *self.kwargs.items()]
        names = (name for name, value in named for _ in tensors_in([value]))
        return tuple(index for index, name in enumerate(names) if name in self.traits.written)

    @property
    def device(self) -> torch.device:
        """The device of the call's outputs."""
        if self._device is None:
            self._device = self._find_device()
        return self._device

    def _find_device(self) -> torch.device:
        device = self["device"]
        if device is None:
            for tensor in self.written or self.tensors:
                if not (tensor.is_cpu or tensor.is_meta):
                    return tensor.device  # indices and 0-d operands may be on the host
            return CPU if self.placeholders or not self.tensors else self.tensors[0].device
        if device.type == "cpu":
            return CPU
        accelerator = torch.accelerator.current_accelerator()
        if device.index is None and accelerator is not None and device.type == accelerator.type:
            return torch.device(device.type, torch.accelerator.current_device_index())
        return device

    @property
    def runs_on(self) -> torch.device:
        """The device whose kernel and generator decide the bits: the CPU for a bound model."""
        device, generator = self.device, self["generator"]
        if device == CPU or (generator is not None and generator.device.type != "cpu"):
            return device
        name = self.traits.name
        cells = [t._cell for t in self.written or self.tensors if is_pending(t)]  # type: ignore[attr-defined]
        if any(
            c.needs_cpu_values and (c.device == device or sharding.is_move_to_mesh(name))
            for c in cells
        ):
            return CPU
        return device

    def mapped(
        self, convert: Callable[[torch.Tensor], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return args and kwargs with each tensor converted, in the order of `self.tensors`."""
        args = tuple(_mapped(value, convert) for value in self.args)
        return args, {name: _mapped(value, convert) for name, value in self.kwargs.items()}

    def invocation(self, op: torch_ops.Op = None) -> Invocation:
        """Return this call without its tensors, for a replay. `op` replaces the operator."""
        numbers = iter(range(len(self.tensors)))
        args, kwargs = self.mapped(lambda _: TensorIndex(next(numbers)))
        if kwargs.get("device") is not None:
            kwargs["device"] = self.runs_on
        return Invocation(op or self.op, args, kwargs)

    def new(self, view: View, dtype: torch.dtype) -> Placeholder:
        """Return a new placeholder for an output. Nothing has written its values yet."""
        cell = Cell(Blank(dtype, view.end), self.tape, self.device)
        cell.is_page_locked = bool(self["pin_memory"])
        if not cell.needs_cpu_values:
            cell.needs_cpu_values = self.runs_on == CPU
        if self.placeholders:
            self._inherit(cell, self.placeholders[0]._cell)
        return make_placeholder(cell, view)

    def _inherit(self, cell: Cell, source: Cell) -> None:
        """Pass the laziness and the sharding notes of an input's cell on to an output's cell."""
        if source.state is CellState.FILLED:
            return
        cell.parent = source if source.state is CellState.IN_MODEL else source.parent
        if self.traits.name in ("_to_copy", "clone"):
            cell.fills_early_on_host = source.fills_early_on_host
        sharding.note_result(cell, source, self.traits.name, in_block=self.block is not None)


def _mapped(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    return [_mapped(item, convert) for item in value] if isinstance(value, list | tuple) else value


def value_of(tensor: torch.Tensor) -> Ref:
    """Return the tensor's current value. A real tensor is copied, since it may change later."""
    if is_pending(tensor):
        return ref_of(tensor)  # type: ignore[arg-type]
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise CannotDefer
    view = View.of(tensor).unexpanded()
    packed = view.packed()
    with torch_ops.plain_torch():
        values = torch.empty(packed.numel, dtype=tensor.dtype, device=CPU)
        packed.on(values).copy_(tensor.as_strided(*view))
    literal = Literal(values)
    literal.why_early = None if isinstance(tensor, Placeholder) else why_early(tensor)
    return Ref(literal, packed.expand(tuple(tensor.shape)))


def constant(value: Any, dtype: torch.dtype, label: str, site: Site | None) -> Ref:
    """Return a 0-d value, which `assign` broadcasts."""
    make = _zero_or_one if isinstance(value, bool) else _one_element
    return Ref(Literal(make(value, dtype), label, site), View((), ()))


def _one_element(value: Any, dtype: torch.dtype) -> torch.Tensor:
    with torch_ops.no_dispatch():
        return torch.empty(1, dtype=dtype, device=CPU).fill_(value)


_zero_or_one = functools.cache(_one_element)  # every shard starts as zeros


def check_writable(target: Placeholder, inputs: Sequence[torch.Tensor] = ()) -> None:
    """Raise `CannotDefer` if `target` overlaps itself, or partly overlaps one of `inputs`.

    The result of such a write is an error, or depends on the order in which the kernel works.
    """
    if not target._view.is_nested:
        raise CannotDefer
    for tensor in inputs:
        if isinstance(tensor, Placeholder) and tensor._cell is target._cell:
            if tensor._view != target._view and overlaps(tensor._view, target._view):
                raise CannotDefer


def assign(
    cell: Cell,
    view: View,
    operands: Sequence[Ref],
    function: Invocation | None = None,
    label: str = "",
    site: Site | None = None,
) -> None:
    """Record a write of `function(operands)`, broadcast, to `view` of `cell`.

    Without `function`, the write is a copy of the only operand.
    """
    if not view.numel:
        return
    if function is None:
        ((node, source),) = operands
        view, source = coalesce(view, source.expand(view.shape))
        is_alike = node.dtype == cell.dtype and node.numel == cell.node.numel
        if is_alike and view == source == View.flat(node.numel):
            cell.node = node
        else:
            cell.node = Write(cell.node, view, None, (Ref(node, source),), label, site)
        return
    # A 0-d operand has lower priority in type promotion, so the replay must pass it as 0-d too.
    wide = [ref.view.expand(view.shape) for ref in operands if ref.view.shape]
    view, *wide = coalesce(view, *wide)
    refs = tuple(Ref(ref.node, wide.pop(0)) if ref.view.shape else ref for ref in operands)
    cell.node = Write(cell.node, view, function, refs, label, site)


def meta_twin(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the same dtype, view and size of storage."""
    if tensor.layout != torch.strided:
        raise CannotDefer
    view = view_of(tensor)
    numel = tensor._cell.node.numel if is_pending(tensor) else view.end  # type: ignore[attr-defined]
    return torch.empty(numel, dtype=tensor.dtype, device="meta").as_strided(*view)


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape that `shapes` broadcast to, or raise `CannotDefer` if there is none."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            ndim = max(len(shape), len(result))
            pairs = list(zip(*((1,) * (ndim - len(s)) + s for s in (result, shape)), strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise CannotDefer
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def view_of(tensor: torch.Tensor) -> View:
    return tensor._view if is_pending(tensor) else View.of(tensor)  # type: ignore[attr-defined]
