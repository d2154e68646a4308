"""Replace a chosen module's `forward` with one that checkpoints or offloads.

The new forward is an attribute of the instance. So the module keeps its class, its children and
their names, and its hooks (FSDP's and DeepSpeed's among them) stay outside the checkpoint and run
once.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paraminit._compat.torch_trace import with_side_effects
from paraminit.ranks.dtensor import is_dtensor
from paraminit.recompute.offload import offloading
from paraminit.recompute.selective import KeptOutputs, compiled_contexts
from paraminit.recompute.state import Place, Snapshot
from paraminit.recompute.targets import modules_by_name

# This attribute also refers to our forward, to find it after another library has wrapped it.
_ATTRIBUTE = "_paraminit_checkpointed"


def install(model: nn.Module, modes: Mapping[str, str]) -> None:
    """Give the named modules these modes, and turn checkpointing off for all other modules."""
    modules = modules_by_name(model)
    wanted = {modules[name]: mode for name, mode in modes.items()}
    for module in model.modules():
        attributes = vars(module)
        ours = attributes.get(_ATTRIBUTE)
        if module in wanted and (ours is None or "forward" not in attributes):
            ours = CheckpointedForward(module, wanted[module], attributes.get("forward"))
            attributes["forward"] = attributes[_ATTRIBUTE] = ours
        elif ours is not None:
            ours.mode = wanted.get(module)
            if ours.mode is None and attributes.get("forward", ours) is ours:
                del attributes[_ATTRIBUTE]
                attributes.pop("forward", None)
                if ours.previous is not None:
                    attributes["forward"] = ours.previous


class CheckpointedForward:
    """Calls its module's own forward in one of the modes, or plainly if `mode` is None.

    `previous` is the instance's `forward` attribute that this one replaced, if there was any.
    """

    def __init__(
        self, module: nn.Module, mode: str | None, previous: Callable[..., Any] | None
    ) -> None:
        # A strong reference would put the module in a cycle, and delay freeing it.
        self.owner = weakref.ref(module)
        self.mode = mode
        self.previous = previous
        self.written: dict[bool, set[Place]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        forward = self._plain(module)
        if self.mode is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.mode == "offload":
            with offloading():
                return forward(*args, **kwargs)
        selective = self.mode == "selective"
        call = RecomputedCall(module, forward, args, kwargs, selective, self.written)
        options: dict[str, Any] = {}
        if torch.compiler.is_compiling():
            # On the CPU, torch 2.13 cannot save both a generator's state and a device mesh for
            # backward. So with DTensors, keep the random operators' outputs and do not redraw them.
            keeps_random = any(is_dtensor(p) and p.is_cpu for p in module.parameters())
            if selective or keeps_random:
                options["context_fn"] = partial(compiled_contexts, selective, keeps_random)
        # Tensors given by keyword are passed too: torch finds the device's generator from them.
        return checkpoint(call.run, *call.tensors(), use_reentrant=False, **options)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._plain(self._module()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.mode, self.previous)

    def _module(self) -> nn.Module:
        module = self.owner()
        if module is None:
            raise ReferenceError("This forward has outlived its module. Keep the module instead.")
        return module

    def _plain(self, module: nn.Module) -> Callable[..., Any]:
        """Return the forward that the module would have without checkpointing."""
        return partial(type(module).forward, module) if self.previous is None else self.previous


class RecomputedCall:
    """One call of a module, which runs in the forward pass and again from the same state."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        selective: bool,
        written: dict[bool, set[Place]],
    ) -> None:
        """`written` maps the training flag to the parameters that earlier calls wrote to."""
        self.written = written
        self.module, self.forward, self.selective = module, forward, selective
        self.values = [*args, *kwargs.values()]
        self.keywords = list(kwargs)
        self.snapshot: Snapshot | None = None
        self.kept: KeptOutputs | None = None

    def tensors(self) -> list[Tensor]:
        """Return the tensor arguments, which `checkpoint` saves and passes to `run`."""
        return [value for value in self.values if isinstance(value, Tensor)]

    def run(self, *tensors: Tensor) -> Any:
        """Run the forward. The first call takes a snapshot, and later calls start from it."""
        if torch.compiler.is_compiling():
            # The compiler recomputes operators and not Python, so side effects happen once.
            return with_side_effects(self._call, self.values)
        if self.snapshot is None:
            return self._first()
        with self.snapshot.restored(tensors) as values, self.kept or nullcontext():
            return self._call(values)

    def _first(self) -> Any:
        # Drop the arguments from `self`. A KV cache among them would form a cycle through the
        # autograd graph, which is never collected.
        values, self.values = self.values, []
        snapshot = Snapshot(self.module, values, self.written.get(self.module.training))
        self.kept = KeptOutputs() if self.selective else None
        # Set the snapshot first: a forward that computes a gradient is recomputed before it ends.
        self.snapshot = snapshot
        with snapshot.watching(), self.kept or nullcontext():
            output = self._call(values)
        self.written.setdefault(self.module.training, set()).update(snapshot.settle())
        if self.kept is not None:
            self.kept.settle(output)
        return output

    def _call(self, values: list[Any]) -> Any:
        count = len(values) - len(self.keywords)
        return self.forward(
            *values[:count], **dict(zip(self.keywords, values[count:], strict=True))
        )
