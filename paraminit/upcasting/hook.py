"""The hook that stores a module's weights when it is registered, and restores them on removal."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from paraminit.modules.hooks import HookRegistry, ModelHook
from paraminit.upcasting import convert, layer
from paraminit.upcasting.choice import Choice, choose
from paraminit.upcasting.codec import STORAGE_DTYPES
from paraminit.upcasting.kinds import is_autocast, is_covered
from paraminit.upcasting.report import UpcastingReport

NAME = "layerwise_upcasting"
Scaling = Literal["channel"] | None

_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class LayerwiseUpcastingHook(ModelHook):
    """Keeps the frozen weights of a module and its submodules in `storage_dtype`.

    Registering it moves them to storage, and removing it brings them back.
    """

    _stores_on_registration = True

    def __init__(
        self,
        storage_dtype: torch.dtype,
        compute_dtype: torch.dtype,
        non_blocking: bool = False,
        *,
        scaling: Scaling = "channel",
    ) -> None:
        if storage_dtype not in STORAGE_DTYPES:
            raise ValueError(f"storage_dtype is one of {STORAGE_DTYPES}, not {storage_dtype!r}.")
        larger = tuple(d for d in _COMPUTE_DTYPES if d.itemsize > storage_dtype.itemsize)
        if compute_dtype not in larger:
            raise ValueError(
                f"compute_dtype must be larger than {storage_dtype}: one of {larger}, "
                f"not {compute_dtype!r}."
            )
        if scaling not in ("channel", None):
            raise ValueError(f"scaling is 'channel' or None, not {scaling!r}.")
        self.storage_dtype = storage_dtype
        self.compute_dtype = compute_dtype
        self.non_blocking = non_blocking
        self.scaling = scaling

    def initialize(self, module: nn.Module) -> None:
        if self._stores_on_registration:
            self._store(module, self._choose_all(module))

    def pre_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Cast a layer's inputs to the compute dtype, which the layers before it may not have."""
        weights = layer.stored_weights(module)
        if not weights or not is_covered(module):
            return None
        dtype = next(iter(weights.values())).compute_in(module)

        def cast(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.dtype == dtype:
                return value
            if not value.is_floating_point() or is_autocast(value.device.type):
                return value
            return value.to(dtype, non_blocking=self.non_blocking)

        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}

    def remove(self, module: nn.Module) -> None:
        convert.check_unsharded(module, "remove")
        for inner in _hooked_through(module):
            convert.restore(inner)

    def _choose_all(self, module: nn.Module) -> Choice:
        everything = (
            (name, inner, None) for name, inner in module.named_modules(remove_duplicate=False)
        )
        return choose(everything, lambda _: True, self.storage_dtype.itemsize)

    def _store(self, module: nn.Module, choice: Choice) -> UpcastingReport:
        convert.check_unsharded(module, "apply")
        convert.check_storable(choice)
        storage, compute = self.storage_dtype, self.compute_dtype
        # bfloat16 has the range of float32 already.
        scaled = self.scaling is not None and storage != torch.bfloat16
        formats = [convert.store(holders, storage, compute, scaled) for holders in choice.ties]
        before = sum(format.shape.numel() * format.original.itemsize for format in formats)
        after = sum(format.nbytes(compute) for format in formats)
        return UpcastingReport(storage, compute, tuple(choice.cast), choice.skipped, before, after)


def _hooked_through(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and its submodules, except subtrees that have a hook of their own."""
    yield module
    for child in module.children():
        if NAME not in HookRegistry(child):
            yield from _hooked_through(child)
