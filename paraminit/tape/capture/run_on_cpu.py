"""Run an operator now, on the CPU, for placeholders that are bound to an accelerator.

Binding must not change the values, so an operator that cannot be deferred still uses the CPU's
kernel and generator. Its results are recorded as literals.
"""

from typing import Any

import torch

from paraminit._compat import torch_ops, torch_tensor
from paraminit._compat.frames import user_site
from paraminit.base.views import View
from paraminit.tape.graph import Literal, Ref
from paraminit.tape.rules.operation import Operation, assign, value_of
from paraminit.tape.tensor.cell import CPU
from paraminit.tape.tensor.placeholder import is_pending, read


def can_run_on_host(call: Operation) -> bool:
    """Return whether the call must give the CPU's bits, and can run on copies of its arguments."""
    traits = call.traits
    if call.device.type in ("cpu", "meta") or call.runs_on != CPU or call.op.namespace != "aten":
        return False
    may_resize = bool(call.written) and traits.writes_only_out
    is_real = any(tensor.is_meta for tensor in call.tensors) or not all(
        map(is_pending, call.written)
    )
    return not (traits.is_view or traits.reads_storage or may_resize or is_real)


def run_on_host(call: Operation) -> Any:
    """Run the call on host copies of its arguments, and return its result.

    The tensors that it writes or makes stay placeholders, so that later operators run on the host
    too.
    """
    written: Any = call.written
    why = f"{call.traits.name} at {user_site()}"
    if call.traits.is_random and call.block is not None:
        call.block.note_random_read()
    for tensor in written:
        tensor._cell.check_readable()
    memory = {cell: cell.compute(CPU) for cell in {tensor._cell for tensor in written}}

    def copy_of(tensor: Any) -> torch.Tensor:
        if not is_pending(tensor):
            return tensor.cpu()
        return tensor._view.on(memory[tensor._cell]) if tensor._cell in memory else read(tensor)

    needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)

    def on_device(out: torch.Tensor) -> torch.Tensor:
        """Return what the caller gets for a host output: usually a bound placeholder."""
        for original, copied in zip(call.tensors, copies, strict=True):
            if out is copied:
                return original
        if needs_graph or not torch_tensor.is_plain(out) or not View.of(out).is_nested:
            return out.to(call.device)
        values: Ref = value_of(out)
        assert isinstance(values.node, Literal)
        values.node.why_early = why
        new = call.new(View.of(out)._replace(offset=0), out.dtype)
        assign(new._cell, new._view, [values])
        return new

    with torch_ops.no_dispatch():
        copies = list(map(copy_of, call.tensors))
        result = call.invocation()(copies)
        for cell, values in memory.items():
            cell.node = literal = Literal(values)
            literal.why_early = why
        return torch_ops.tree_map_only(torch.Tensor, on_device, result)
