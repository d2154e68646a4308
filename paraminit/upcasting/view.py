"""What `layer.weight` returns: a tensor subclass of the compute dtype, with no memory of its own.

Each operation on this view upcasts the stored bytes, and drops the upcast values when it is done.
Autograd sits above `__torch_dispatch__`, so it saves the view, and the backward pass upcasts again.
This needs no forward hook, so a parent may read its child's weight without calling the child.
"""

import weakref
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from paraminit._compat import torch_ops, torch_tensor
from paraminit.ranks.dtensor import is_dtensor
from paraminit.upcasting import codec, copies, sharded
from paraminit.upcasting.kinds import is_autocast, is_matmul
from paraminit.upcasting.stored import Bytes

aten = torch.ops.aten
ViewStep = Callable[[Any], Any]

REMOVE = "HookRegistry(model).remove('layerwise_upcasting', recurse=True)"

# The views in use, so that a weight is the same object each time and under each tied name.
_views: "weakref.WeakValueDictionary[tuple[Any, ...], Tensor]" = weakref.WeakValueDictionary()


def read(stored: Bytes, layer: nn.Module) -> Tensor:
    """Return a stored weight of `layer` as model code sees it."""
    format, codes = stored.format, stored.codes
    if stored.scales.requires_grad:
        refuse_change("training its scales")
    if torch.compiler.is_compiling():
        return _read_in_graph(stored, layer)
    key = (
        id(codes),
        id(stored.scales),
        stored.compute,
        codes.device,
        torch.is_inference_mode_enabled(),
    )
    view = _views.get(key)
    if view is None:
        # Run no operator here. A recomputation may find the view cached, and selective
        # checkpointing would then see other operators than in the forward pass.
        shape = sharded.to_local(codes).shape[: len(format.shape)] if is_dtensor(codes) else None
        view = UpcastWeight(stored, (), shape or format.shape, dtype=stored.compute)
        view = sharded.wrap(view, codes, format.shape)
        vars(view).update(format.attributes)
        _views[key] = torch_tensor.mark_as_parameter(view)
    return view


def _read_in_graph(stored: Bytes, layer: nn.Module) -> Tensor:
    """Upcast the weight with plain operators, for torch.compile."""
    from torch.utils.checkpoint import checkpoint

    def upcast(codes: Tensor, scales: Tensor | None, ticket: Tensor | None) -> Tensor:
        if ticket is not None:
            codes = copies.checked_codes(codes, ticket)
        return codec.decode_traceably(codes, scales, format.storage, compute).to(dtype)

    format, device = stored.format, stored.codes.device.type
    dtype = compute = stored.compute
    # The compiler would save autocast's copy for backward. Make that cast here instead, if it loses
    # no precision.
    if is_autocast(device) and is_matmul(layer) and dtype != torch.float64:
        lower = torch.get_autocast_dtype(device)
        dtype = lower if format.storage.itemsize == 1 or format.storage == lower else dtype
    # The checkpoint makes the compiler upcast again in the backward graph.
    values = checkpoint(
        upcast,
        sharded.to_local(stored.codes),
        stored.local_scales(),
        format.ticket,
        use_reentrant=False,
        preserve_rng_state=False,
    )
    return sharded.wrap(values, stored.codes, format.shape)


def refuse_change(what: str) -> NoReturn:
    """Raise the error for an attempt, described by `what`, to change a stored weight."""
    raise RuntimeError(
        f"A weight in low-precision storage is read-only, so {what} cannot change it. Do this "
        f"before apply_layerwise_upcasting, use load_state_dict, or undo the cast with {REMOVE}."
    )


class UpcastWeight(Tensor):
    """A stored weight, with `steps` to apply after upcasting: views and autocast's casts."""

    _stored: Bytes
    _steps: tuple[ViewStep, ...]

    __torch_function__ = torch_tensor.NO_TORCH_FUNCTION

    def __new__(
        cls, stored: Bytes, steps: tuple[ViewStep, ...], size: torch.Size, **properties: Any
    ) -> "UpcastWeight":
        self = torch_tensor.wrapper_subclass(cls, size, device=stored.codes.device, **properties)
        self._stored, self._steps = stored, steps
        return self

    def _bytes(self) -> Bytes:
        """Return the scales and codes, after checking that they are readable and up to date."""
        if self._stored.is_released:
            raise RuntimeError(
                "ZeRO-3 has partitioned this stored weight. Read it inside "
                "`deepspeed.zero.GatheredParameters(layer.parameters())`."
            )
        copies.check_no_write_is_lost(self._stored.format)
        return self._stored

    def _values(self) -> Tensor:
        """Upcast the weight, and apply the deferred steps."""
        values = self._bytes().decode_local(self._stored.compute)
        for step in self._steps:
            values = step(values)
        return values

    def _defer(self, step: Callable[[Tensor], Any]) -> Any:
        """Return views that will also apply `step`. Their shapes come from running it on meta."""
        like = torch.empty(0, dtype=self.dtype, device="meta")
        result = step(like.as_strided(self.shape, self.stride(), self.storage_offset()))
        if isinstance(result, Tensor):
            return self._followed_by(result, step)
        return [self._followed_by(part, step, itemgetter(i)) for i, part in enumerate(result)]

    def _followed_by(self, like: Tensor, *steps: ViewStep) -> "UpcastWeight":
        # A view must be an inference tensor exactly if its base is.
        with torch.inference_mode(self.is_inference()):
            return UpcastWeight(
                self._stored,
                (*self._steps, *steps),
                like.shape,
                strides=like.stride(),
                storage_offset=like.storage_offset(),
                dtype=like.dtype,
            )

    def _look_up(self, indices: Tensor) -> Tensor:
        """Upcast only the rows of an embedding that are asked for."""
        format, scales, codes = self._bytes()
        rows = indices.reshape(-1)
        row_scales = scales.index_select(0, rows).unsqueeze(1) if format.scaled else None
        values = codec.decode(codes.index_select(0, rows), row_scales, format.storage, self.dtype)
        return values.view(*indices.shape, self.size(1))

    def _is_table(self) -> bool:
        """Return whether `_look_up` can select rows directly from the codes."""
        format, _, codes = self._stored
        return not self._steps and format.channels.dim == 0 and type(codes.detach()) is Tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if func.is_view and torch_ops.has_composite_kernel(func):
                return func.decompose(*args, **kwargs)  # It may copy instead, as `to` does.
            if func.is_view or _is_autocast_copy(func, kwargs):
                rest = args[1:]
                return args[0]._defer(lambda tensor: func(tensor, *rest, **kwargs))
            if func is aten.embedding.default and args[0]._is_table():
                return args[0]._look_up(args[1])
        if any(
            isinstance(tensor, cls) for tensor in torch_ops.written_arguments(func, args, kwargs)
        ):
            refuse_change(f"{func}")
        args, kwargs = torch_ops.tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        unfreezes = name == "requires_grad" and value and isinstance(self, nn.Parameter)
        if name == "data" or unfreezes:
            refuse_change(f"setting .{name}")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def data_ptr(self) -> int:
        raise RuntimeError(
            "A weight in low-precision storage has no memory of its dtype to point to. Pass "
            "`weight.clone()`, or skip this layer in apply_layerwise_upcasting."
        )

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._detached_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._detached_copy().__reduce_ex__(protocol)

    def _detached_copy(self) -> Tensor:
        values = self._values()
        return nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        storage = self._stored.format.storage
        return f"UpcastWeight(size={tuple(self.shape)}, dtype={self.dtype}, stored as {storage})"


def _is_autocast_copy(func: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether this call may be autocast's cast of the weight, which autograd would save."""
    if func is not aten._to_copy.default or kwargs.keys() - {"dtype", "non_blocking"}:
        return False
    return torch.is_grad_enabled() and torch_ops.in_autocast_block()
