"""The rule for every other operator: record the call, and replay it on whole tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from paraminit import rng
from paraminit._compat import torch_ops, torch_tensor
from paraminit._compat.frames import user_site
from paraminit.tape.geometry import View
from paraminit.tape.nodes import Argument, Call, Invocation, Ref, Result
from paraminit.tape.operation import (
    CannotDefer,
    Operation,
    assign,
    check_writable,
    constant,
    run_on_meta,
    value_of,
    view_of,
)
from paraminit.tape.placeholder import Placeholder, tensors_in
from paraminit.tape.replay import evaluate


@dataclasses.dataclass(frozen=True, slots=True)
class Run:
    """Call an operator, and list the arguments that it wrote and then the tensors that it made."""

    invocation: Invocation
    written: tuple[int, ...]
    made: tuple[int, ...]

    def __call__(self, tensors: Sequence[torch.Tensor], **options: Any) -> list[torch.Tensor]:
        outputs = tensors_in([self.invocation(tensors, **options)])
        return [tensors[i] for i in self.written] + [outputs[i] for i in self.made]


def record_whole(call: Operation, label: str = "") -> Any:
    written = call.written_indices
    twins, result = _infer(call, written)
    outputs = tensors_in([result])
    made = tuple(i for i, out in enumerate(outputs) if not any(out is twin for twin in twins))
    layouts = [View.of(twins[i])._replace(offset=0) for i in written]
    layouts += [View.of(outputs[i]) for i in made]
    run = Run(call.invocation(), written, made)
    arguments = [_argument(call, tensor) for tensor in call.tensors]
    position = _advance_generator(call, run, arguments) if call.traits.is_random else None
    reason = "it has no rule for a region" if position is None else "its draws cannot be skipped"
    node = Call(run, arguments, layouts, reason, label or call.traits.name, user_site(), position)

    new = [call.new(View.of(outputs[i]), outputs[i].dtype) for i in made]
    for index, target in enumerate([*(call.tensors[i] for i in written), *new]):
        assert isinstance(target, Placeholder)
        ref = Ref(Result(node, index, target._cell.dtype), layouts[index])
        assign(target._cell, target._view, [ref])
    stands_for = dict(zip(map(id, twins), call.tensors, strict=True))
    stands_for.update((id(outputs[i]), out) for i, out in zip(made, new, strict=True))
    return _substitute(result, stands_for)


def _infer(call: Operation, written: tuple[int, ...]) -> tuple[list[torch.Tensor], Any]:
    """The shapes of the outputs, if that is all that is needed to go on without values."""
    if call.traits.is_random and "generator" not in call.traits.arguments:
        raise CannotDefer  # it could not be replayed without touching the default generator
    if not all(t.is_cpu or isinstance(t, Placeholder) for t in call.tensors):
        raise CannotDefer
    twins, result = run_on_meta(call)
    for i in written:
        check_writable(call.tensors[i], call.tensors)  # type: ignore[arg-type]
        if View.of(twins[i]) != view_of(call.tensors[i]):
            raise CannotDefer
    storages = set(map(torch_tensor.storage_id, twins))
    for out in result if isinstance(result, list | tuple) else [result]:
        if out is None or any(out is twins[i] for i in written):
            continue
        if not isinstance(out, torch.Tensor) or not out.is_meta or out.layout != torch.strided:
            raise CannotDefer
        if out.is_quantized or out.is_conj() or not View.of(out).is_nested:
            raise CannotDefer
        if torch_tensor.storage_id(out) in storages:
            raise CannotDefer
    return twins, result


def _argument(call: Operation, tensor: torch.Tensor) -> Argument:
    view = view_of(tensor)
    is_fill = call.traits.is_random and call.traits.written == ("self",)
    if is_fill and sum(tensor is other for other in call.tensors) == 1 and tensor is call["self"]:
        # Its old values are never read, so they need never be computed.
        zero = constant(0, tensor.dtype, "", None)
        return Argument(Ref(zero.node, zero.view.expand(view.shape)), view)
    return Argument(value_of(tensor), view)


def _advance_generator(call: Operation, run: Run, arguments: list[Argument]) -> rng.Position:
    """Only running the operator tells how many draws it takes. Its result is dropped."""
    generator = call["generator"] or torch.default_generator
    if generator.device.type != "cpu":
        raise CannotDefer
    if any(argument.ref.node.is_random for argument in arguments):
        call.tape.note_random_read()
    tensors = [evaluate(ref, call.tape.memo, layout) for ref, layout in arguments]
    position = rng.Position.of(generator)
    with torch_ops.plain_torch():
        run(tensors)
    return position


def _substitute(result: Any, stands_for: dict[int, torch.Tensor]) -> Any:
    if isinstance(result, list | tuple):
        items = [_substitute(item, stands_for) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result if result is None else stands_for[id(result)]
