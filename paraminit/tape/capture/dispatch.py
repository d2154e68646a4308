"""Decide, for each operator call, whether to record it or to run it now.

`dispatch` first tries to record the call with a rule from rules/. Any check or rule may raise
`CannotDefer`, and the call then runs on real memory. In that case the placeholders that the
operator writes or aliases are filled. The operator gets temporary copies of the other placeholders,
which stay lazy.
"""

import contextlib
import copy
from typing import Any

import torch

from paraminit import rng
from paraminit._compat import frames, torch_dist, torch_ops, torch_settings, torch_tensor
from paraminit.base.views import View
from paraminit.errors import NotMaterializedError
from paraminit.tape.capture.run_on_cpu import can_run_on_host, run_on_host
from paraminit.tape.lifecycle import is_bound, is_in_lazy_model
from paraminit.tape.rules import (
    CUSTOM_RULES,
    DEVICE_NEUTRAL,
    RULES,
    record_view,
    record_whole,
    view_by,
)
from paraminit.tape.rules.draws import record_on_device
from paraminit.tape.rules.operation import (
    CannotDefer,
    Operation,
    assign,
    meta_twin,
    traits,
    value_of,
)
from paraminit.tape.rules.whole import can_replay_on
from paraminit.tape.tensor import sharding
from paraminit.tape.tensor.cell import CPU, CellState, Tape, lock
from paraminit.tape.tensor.early_fills import note_early, why_early
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    attach_memory,
    is_pending,
    read,
    real_view,
    tensors_in,
)

aten = torch.ops.aten
_PLAIN_VIEWS = {aten.slice.Tensor, aten.view.default, aten.detach.default}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


def dispatch(
    op: torch_ops.Op, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], block: Tape | None
) -> Any:
    """Record or run one operator call. `block` is the tape that this thread records on, if any."""
    if block is not None and torch_ops.in_fake_mode():
        return op(*args, **kwargs)  # e.g. DTensor's shape inference, which draws nothing
    if op in _PLAIN_VIEWS:
        # A shortcut for most of what sharding does. The checks below would give the same result.
        with lock, torch_ops.no_torch_function(), contextlib.suppress(CannotDefer):
            if isinstance(base := args[0], Placeholder) and base._cell.stays_lazy:
                return view_by(op, base, args[1:], kwargs)
    if any(
        torch_tensor.has_own_dispatch(cls) and not issubclass(cls, Placeholder) for cls in types
    ):
        return NotImplemented  # a subclass such as DTensor calls again with its local tensors
    with torch_ops.no_torch_function():
        if block is None and traits(op).is_composite:
            return torch_ops.decompose(op, args, kwargs)
        with lock:
            call = Operation(op, args, kwargs, block)
            for tensor in call.placeholders:
                if not tensor._cell.stays_lazy:
                    attach_memory(tensor, "a use outside its model")
            with contextlib.suppress(CannotDefer):
                return _record(call)
            if can_run_on_host(call):
                return run_on_host(call)
            args, kwargs = _real_arguments(call)
        # The lock is released here, since the operator may be slow or wait for other threads.
        result = _run_now(call, args, kwargs)
        _note_early_results(call, result)
        return result


def record_cut(op: torch_ops.Op, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record one of FSDP2's calls of a placeholder's method, or return NotImplemented."""
    with lock, torch_ops.no_torch_function(), contextlib.suppress(CannotDefer):
        if isinstance(tensor, Placeholder) and tensor._cell.state is CellState.IN_MODEL:
            if op is aten.view.default:  # as a method, `view` takes its sizes one by one
                return view_by(op, tensor, (args,), kwargs)
            if traits(op).is_view:
                return view_by(op, tensor, args, kwargs)
            return dispatch(op, (), (tensor, *args), kwargs, None)
    return NotImplemented


def _record(call: Operation) -> Any:
    """Record the call with its rule and return its result, or raise `CannotDefer`."""
    pending = [tensor for tensor in call.placeholders if is_pending(tensor)]
    if not (pending or _creates(call)):
        raise CannotDefer
    if call.traits.is_collective:
        return _collective(call)
    if call.traits.is_random and any(tensor._cell.whole for tensor in pending):
        sharding.refuse_draw_by_dtensor(call.traits.name)
    if call["layout"] not in (None, torch.strided) or call.device.type == "meta":
        raise CannotDefer
    if call["dtype"] in _QUANTIZED:
        raise CannotDefer
    if not all(map(is_pending, call.written)) or (call.block is None and _wants_values(call)):
        raise CannotDefer
    if call.traits.is_view:
        return record_view(call)
    if _is_custom(call) and (custom := CUSTOM_RULES.get(call.op.name())):
        return custom(call)
    if call.op not in DEVICE_NEUTRAL:
        if not _has_fitting_devices(call):
            raise CannotDefer  # so that torch raises its own error
        if call.runs_on != CPU:  # a device's bits may differ from the CPU's, and vary by shape
            return record_on_device(call)
    if torch_settings.flushes_denormals() and _may_meet_denormals(call):
        return record_whole(call)  # regions are replayed without flushing
    result = RULES.get(call.op, record_whole)(call)
    return record_whole(call) if result is NotImplemented else result


def _may_meet_denormals(call: Operation) -> bool:
    """Return whether `torch.set_flush_denormal` could change the result of the call."""
    if call.op in DEVICE_NEUTRAL:  # of the casts, only those from and to float64 obey the flag
        dtypes = {tensor.dtype for tensor in call.tensors} | {call["dtype"]} - {None}
        is_cast = len(dtypes) > 1 and "copy" in call.traits.name
        return is_cast and not dtypes.isdisjoint((torch.float64, torch.complex128))
    if call.traits.is_random:
        numbers = (abs(arg) for arg in call.args if isinstance(arg, float) and arg)
        return not all(1e-20 < number < 1e20 for number in numbers)
    return True


def _creates(call: Operation) -> bool:
    """Return whether the call is a factory to record: it has no inputs, or only a meta shape."""
    if (
        call.block is None
        or "device" not in call.traits.arguments
        or not can_replay_on(call.device)
    ):
        return False
    copies_shape = "_like" in call.traits.name or "new_" in call.traits.name
    if call.tensors and not (call.tensors[0].is_meta and copies_shape):
        return False
    # Tensors without elements stay real. torch makes them in order to point them at a storage, and
    # users make them for `out=` to resize.
    return 0 not in (call["size"] or ())


def _has_fitting_devices(call: Operation) -> bool:
    """Return whether torch would accept the mix of devices among the call's tensors.

    On an accelerator, torch takes only indices and 0-d operands from the host. A bound placeholder
    counts as a CPU tensor, so it may be mixed with any host tensor.
    """
    device = call.device
    if call["device"] is not None or (device != CPU and call.runs_on == CPU):
        return True
    if device == CPU:
        return all(t.is_cpu or t.is_meta or is_bound(t) for t in call.tensors)
    indices = {id(tensor) for tensor in tensors_in([call["indices"]])}
    others = (tensor for tensor in call.tensors if tensor.device != device)
    return all(t.is_cpu and (not t.dim() or id(t) in indices) for t in others)


def _wants_values(call: Operation) -> bool:
    """Return whether a call outside an `InitContext` block needs real values.

    A call that mixes real data with placeholders is taken for a computation, unless it writes to a
    lazy model, which makes it an initialisation.
    """
    if all(is_pending(tensor) or not tensor.dim() for tensor in call.tensors):
        return False
    if any(tensor._cell.tape.is_open for tensor in call.placeholders):
        return False  # this thread works for a block that another thread has open
    return not (call.written and all(map(is_in_lazy_model, call.written)))


def _collective(call: Operation) -> Any:
    """Record the scatter or broadcast of `distribute_tensor` as a local copy.

    Any other collective runs on real memory in an `InitContext` block or with `fills_on_use`, and
    is otherwise an error.
    """
    local_part = frames.own_part_of_distributed_tensor()
    may_fill = any(tensor._cell.tape.fills_on_use for tensor in call.placeholders)
    if local_part is None and (call.block is not None or may_fill):
        raise CannotDefer
    if local_part is None and (shards := [t for t in call.placeholders if t._cell.whole]):
        raise NotMaterializedError(
            f"{frames.user_site()} needs other ranks' parts of a sharded tensor that has no values "
            f"yet. This rank's part has shape {tuple(shards[0].shape)}. Move that line before "
            "sharding, or after paraminit.materialize(model)."
        )
    if local_part is None:
        raise NotMaterializedError(
            f"{call.traits.name.strip('_')} was asked to send a tensor that has no values yet. "
            "Call paraminit.materialize(model) after sharding it, and before wrapping it in "
            "DistributedDataParallel or running it."
        )
    # Each rank has the recording, so it can cut out its own part instead of receiving it.
    (out,) = outputs = call.args[0]
    sharding.note_received(out._cell)
    if out is not local_part:
        assign(out._cell, out._view, [value_of(local_part)])
    return outputs, torch_dist.finished_work()


def _note_early_results(call: Operation, result: Any) -> None:
    """Note on the results of a call that ran now why they were computed early, for the report.

    This applies if an argument was a placeholder, or was itself filled early.
    """
    if call.traits.is_view or call.written or not (call.placeholders or call.block):
        return
    causes = () if call.placeholders else filter(None, map(why_early, call.tensors))
    if (cause := next(iter(causes), None)) or call.placeholders:
        for tensor in tensors_in([result]):
            if tensor.layout == torch.strided:
                note_early(tensor, cause or call.traits.name, add_site=not cause)


def _real_arguments(call: Operation) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return real arguments: fill what the operator writes or aliases, and copy the rest."""
    if call.traits.is_random and call.block is not None and call.device.type != "meta":
        call.block.note_random_read()
    if not call.placeholders:
        return call.args, call.kwargs
    written = call.written
    shares_memory = call.traits.is_view or call.traits.is_collective or call.traits.reads_storage
    need_memory = call.placeholders if shares_memory else written
    for tensor in need_memory:
        if isinstance(tensor, Placeholder):
            attach_memory(tensor, call.traits.name)
    on_meta = call.device.type == "meta" or any(tensor.is_meta for tensor in written)

    is_custom = _is_custom(call)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Placeholder):
            return tensor
        if not is_pending(tensor):
            attach_memory(tensor, call.traits.name)
            return real_view(tensor, "") if is_custom else tensor
        return meta_twin(tensor) if on_meta else read(tensor).to(tensor.device)

    # A tensor that is passed twice is converted only once.
    distinct = {id(tensor): tensor for tensor in call.tensors}
    real = {key: convert(tensor) for key, tensor in distinct.items()}
    return call.mapped(lambda tensor: real[id(tensor)])


def _is_custom(call: Operation) -> bool:
    """Return whether the operator is a library's own: neither aten's nor a collective."""
    return call.op.namespace != "aten" and not call.traits.is_collective


def _run_now(call: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the operator on real arguments, and update the placeholders that it wrote."""
    is_custom = _is_custom(call)
    may_draw = is_custom and call.block is not None
    before = rng.Position.of(torch.default_generator).anchor if may_draw else None
    # A custom operator is passed no placeholders, but may use others internally, so dispatch must
    # stay on for it.
    with (
        torch_ops.no_dispatch() if call.placeholders and not is_custom else contextlib.nullcontext()
    ):
        result = call.op(*args, **kwargs)
    if may_draw and before != rng.Position.of(torch.default_generator).anchor:
        call.tape.note_random_read()
    with lock:
        if call.placeholders and call.written:
            real_tensors = tensors_in((*args, *kwargs.values())) if is_custom else None
            for index in call.written_indices:
                if isinstance(tensor := call.tensors[index], Placeholder):
                    if real_tensors:
                        torch_tensor.set_data(tensor, real_tensors[index])
                    _follow_storage(tensor)
    return result


def _follow_storage(tensor: Placeholder) -> None:
    """Update a filled placeholder's view and cell, which `resize_` or `set_` may have changed."""
    tensor._view = View(*torch_tensor.true_view(tensor))
    real = tensor._cell.real
    assert real is not None
    if torch_tensor.storage_id(real) != torch_tensor.storage_id(tensor):
        tensor._cell = copy.copy(tensor._cell)
        with torch_ops.no_dispatch():
            tensor._cell.real = tensor.as_strided((0,), (1,), 0)
