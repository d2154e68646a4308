"""Write to some rows of a lazy sharded tensor, as in `weight[padding_idx].zero_()`.

To index a sharded dimension, DTensor gathers the tensor, which needs its values. On a lazy tensor,
such an index returns a `ShardedSlice` instead. The slice cannot be read. A write to it is recorded
by each rank for the part that lies in its own shard.
"""

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from paraminit import tape
from paraminit._compat.frames import user_site
from paraminit._compat.torch_ops import tensors_in_tree
from paraminit.base.boxes import Region, absolute, overlap, relative, shape_of
from paraminit.errors import NotMaterializedError
from paraminit.ranks.dtensor import is_dtensor, local, owned_boxes

RANDOM_FILLS = (
    *("normal_", "uniform_", "bernoulli_", "random_"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_"),
)
_ELEMENTWISE = ("fill_", "zero_", "copy_", "add_", "sub_", "mul_", "div_", "clamp_")
_METADATA = ("shape", "size", "dim", "ndim", "ndimension", "numel", "dtype")


def is_lazy_shard(tensor: Any) -> bool:
    return is_dtensor(tensor) and tape.is_shard_of(local(tensor), tensor.numel())


def whole_like(tensor: torch.Tensor, device: torch.device, arguments: list[Any]) -> torch.Tensor:
    """Return an empty tensor with the full shape of the DTensor `tensor`, for a random fill.

    If the fill's `arguments` include a generator, its device is used instead of `device`.
    """
    generators = (argument for argument in arguments if isinstance(argument, torch.Generator))
    device = next((generator.device for generator in generators), device)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def part_of(tensor: Any, index: Any) -> "ShardedSlice | None":
    """Return `tensor[index]` as a `ShardedSlice`, or None to leave the indexing to DTensor.

    `tensor` must be lazy, and `index` must cut a sharded dimension with only integers and plain
    slices.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    if not is_lazy_shard(tensor) or not all(map(_is_plain, items)):
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (tensor.dim() - len(items) + (... in items))
    if len(items) != tensor.dim() or ... in items:
        return None
    spans = [range(size)[item] for size, item in zip(tensor.shape, items, strict=True)]
    for axis, placement in enumerate(tensor.placements):
        dim = getattr(placement, "dim", None)
        if dim is not None and tensor.device_mesh.size(axis) > 1:
            if spans[dim] != range(tensor.shape[dim]):
                return ShardedSlice(tensor, spans)
    return None


class ShardedSlice:
    """A box of a lazy DTensor. It has the methods that initializers use."""

    def __init__(self, tensor: torch.Tensor, spans: list[range | int]) -> None:
        self._tensor = tensor
        self._index = tuple(
            s if isinstance(s, int) else slice(s.start, s.start + len(s)) for s in spans
        )
        self._box = tuple(slice(i, i + 1) if isinstance(i, int) else i for i in self._index)
        shape = [len(span) for span in spans if isinstance(span, range)]
        self._meta = torch.empty(shape, dtype=tensor.dtype, device="meta")
        self.device, self.is_meta = tensor.device, False

    @property
    def data(self) -> "ShardedSlice":
        return self

    def detach(self) -> "ShardedSlice":
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._meta, name)
        if name in RANDOM_FILLS:
            return functools.partial(self.draw, getattr(torch.Tensor, name))
        if name in _ELEMENTWISE:
            return functools.partial(self._write, name)
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func.__module__ == "torch.nn.init" and (part := options.pop("tensor", None)) is not None:
            return part.draw(func, **options)
        _refuse("a part of a sharded tensor")

    def draw(self, fill: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "ShardedSlice":
        """Record `fill` on this slice of the unsharded tensor, and copy in this rank's piece."""
        arguments, tensor = [*args, *kwargs.values()], self._tensor
        if tensors_in_tree(arguments) or tape.storage_of(local(tensor))[1] != tensor.numel():
            self._refuse()
        tape.recut(
            local(tensor),
            list(self._pieces()),
            lambda device: whole_like(tensor, device, arguments),
            lambda whole: fill(whole[self._index], *args, **kwargs),
        )
        return self

    def assign(self, value: Any) -> None:
        """Record `tensor[index] = value` for this slice."""
        if (
            isinstance(value, ShardedSlice)
            and value._tensor is self._tensor
            and value._box == self._box
        ):
            return  # the last step of `tensor[index] *= 2`
        while isinstance(value, torch.Tensor) and value.dim() > self.ndim and len(value) == 1:
            value = value[0]
        self._write("copy_" if isinstance(value, torch.Tensor) else "fill_", value)

    @torch.no_grad()
    def _write(self, name: str, /, *args: Any, **kwargs: Any) -> "ShardedSlice":
        """Apply the in-place method `name` to the pieces of this slice that this rank holds."""
        if any(
            isinstance(arg, ShardedSlice) or is_dtensor(arg) for arg in (*args, *kwargs.values())
        ):
            self._refuse()
        for operand in tensors_in_tree((*args, *kwargs.values())):
            operand.expand(self._meta.shape)  # so that a rank without a piece raises too
        for box, place in self._pieces():
            piece_of = functools.partial(self._piece_of, box)
            options = {key: piece_of(value) for key, value in kwargs.items()}
            getattr(local(self._tensor)[place], name)(*map(piece_of, args), **options)
        return self

    def _piece_of(self, box: Region, operand: Any) -> Any:
        """Return the part of a broadcast operand that belongs to `box`."""
        if not isinstance(operand, torch.Tensor) or not operand.dim():
            return operand
        within = relative(box, self._box)
        return operand.expand(self._meta.shape).reshape(shape_of(self._box))[within]

    def _pieces(self) -> Iterator[tuple[Region, Region]]:
        """Yield this rank's boxes within the slice, each with its place in the local shard."""
        for box, place in owned_boxes(self._tensor):
            if (common := overlap(box, self._box)) is not None:
                yield common, absolute(relative(common, box), place)

    def _refuse(self, *_: Any) -> NoReturn:
        _refuse(f"a part of a sharded tensor of shape {tuple(self._tensor.shape)}")

    __iadd__ = functools.partialmethod(_write, "add_")
    __isub__ = functools.partialmethod(_write, "sub_")
    __imul__ = functools.partialmethod(_write, "mul_")
    __itruediv__ = functools.partialmethod(_write, "div_")
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __neg__ = __getitem__ = __setitem__ = __float__ = __bool__ = _refuse


def _is_plain(item: Any) -> bool:
    is_integer = isinstance(item, numbers.Integral) and not isinstance(item, bool)
    return is_integer or item is ... or (isinstance(item, slice) and item.step in (None, 1))


def _refuse(what: str) -> NoReturn:
    raise NotMaterializedError(
        f"{user_site()} uses {what}, which has no values yet and can only be filled. "
        "Move that line before sharding, or after paraminit.materialize(model)."
    )
