"""`verify`: build a model plainly and under `InitContext`, and compare the two."""

import contextlib
import dataclasses
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from paraminit._compat import torch_device
from paraminit.context.context import InitContext
from paraminit.context.materialize import materialize
from paraminit.fill.report import Report
from paraminit.modules.holdings import registered, unregistered, walk
from paraminit.ranks import devices


@dataclasses.dataclass(frozen=True)
class Verification:
    """The outcome of `verify`. It is true if the two builds are the same.

    Attributes:
        difference: The first difference found, or None.
        tensors: How many tensors were compared.
        report: What `materialize` did for the lazy build.
    """

    difference: str | None
    tensors: int
    report: Report = dataclasses.field(repr=False)

    @property
    def ok(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.difference:
            return f"The lazy build differs from a plain one: {self.difference}"
        return f"The lazy build equals a plain one: {self.tensors} tensors, ties and the generator."


class Built(NamedTuple):
    """A model, and the generator states that building it left."""

    model: nn.Module
    generator_state: torch.Tensor
    device_states: Sequence[torch.Tensor] = ()


def verify(build: Callable[[], nn.Module], *, seed: int = 0) -> Verification:
    """Check that `build()` under `InitContext` gives what it gives plainly.

    Compares the bits of every parameter, buffer and tensor attribute, their devices, ties,
    `requires_grad` and where the generators are left. It needs memory for two whole models. The
    generators of torch, numpy and Python are seeded for each build, and put back afterwards.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise TypeError("verify() takes a function that builds the model, as in lambda: Model().")
    devices.default_to_local_rank()
    plain = _run(build, seed)
    lazy = _run(InitContext(lazy=True)(build), seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing wrote")
        report = materialize(lazy.model)
    difference = compare(plain, lazy)
    if difference:
        # The first build may have filled a cache, or left memory unwritten.
        del plain
        with _unwritten_memory_marked():
            plain = _run(build, seed)
        unwritten = {entry.name for entry in report.tensors if entry.unwritten}
        difference = compare(plain, lazy, unwritten)
    if difference and not unwritten:
        with _unwritten_memory_marked():
            if compare(plain, _run(build, seed)):
                difference += " Two plain builds differ too, so the seed does not decide the model."
    return Verification(difference, len(set(map(id, _tensors(lazy.model).values()))), report)


def compare(
    plain: Built, other: Built, unwritten: frozenset[str] | set[str] = frozenset()
) -> str | None:
    """Describe the first difference between two builds, or return None.

    In the tensors named in `unwritten`, a zero in `other` matches memory that is marked as
    unwritten in `plain`.
    """
    expected, actual = _tensors(plain.model), _tensors(other.model)
    only = [name for name in (*expected, *actual) if (name in expected) != (name in actual)]
    if only:
        return f"{only[0]} exists only in the {'plain' if only[0] in expected else 'lazy'} build."
    ties, other_ties = _ties(expected), _ties(actual)
    for name, tensor in expected.items():
        if ties[name] != other_ties[name]:
            return f"{name} shares memory with {other_ties[name]}, but should with {ties[name]}."
        has_gaps = not unwritten.isdisjoint(ties[name])
        if problem := _tensor_difference(tensor, actual[name], has_gaps):
            return f"{name} {problem}."
    if not torch.equal(plain.generator_state, other.generator_state):
        return "torch's generator is left in another state."
    if not all(map(torch.equal, plain.device_states, other.device_states)):
        return "the accelerator's generator is left in another state."
    return None


def _run(build: Callable[[], nn.Module], seed: int) -> Built:
    """Call `build` with every generator seeded, and restore the generators afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = devices.accelerator()
    on_devices = torch_device.forked_generators(kind) if kind else contextlib.nullcontext()
    try:
        with torch.random.fork_rng(devices=[]), on_devices:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            model = build()
            if not isinstance(model, nn.Module):
                raise TypeError(f"The function returned {type(model).__name__}, not an nn.Module.")
            return Built(model, torch.get_rng_state(), _device_states(kind))
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _device_states(kind: str | None) -> list[torch.Tensor]:
    return [generator.get_state() for generator in torch_device.generators(kind)] if kind else []


@contextlib.contextmanager
def _unwritten_memory_marked() -> Iterator[None]:
    """Mark unwritten memory: in deterministic mode, `torch.empty` gives NaN or the largest int."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    modules = list(walk(model, every_name=True))
    return {
        holding.name: holding.tensor for holding in (*registered(modules), *unregistered(modules))
    }


def _has_memory(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.numel() == 0)


def _ties(tensors: dict[str, torch.Tensor]) -> dict[str, list[str]]:
    """Map each name to all the names whose tensors share its storage."""
    groups: dict[int, list[str]] = {}
    ties = {}
    for name, tensor in tensors.items():
        is_dense = _has_memory(tensor) and tensor.layout == torch.strided
        key = tensor.untyped_storage().data_ptr() if is_dense else id(tensor)
        ties[name] = groups.setdefault(key, [])
        ties[name].append(name)
    return ties


def _tensor_difference(expected: torch.Tensor, actual: torch.Tensor, has_gaps: bool) -> str | None:
    """Describe how two tensors differ, or return None. `has_gaps` allows unwritten elements."""
    if nn.parameter.is_lazy(expected) or nn.parameter.is_lazy(actual):
        return None if type(expected) is type(actual) else "has a shape in one build only"
    for what in ("shape", "dtype", "device", "requires_grad"):
        if getattr(expected, what) != getattr(actual, what):
            return f"has {what} {getattr(actual, what)}, not {getattr(expected, what)}"
    if not _has_memory(expected):
        return None
    expected, actual = (_dense(tensor) for tensor in (expected, actual))
    if has_gaps:
        expected = expected.masked_fill(_is_marked(expected) & (actual == 0), 0)
    wrong = (_bytes(expected) != _bytes(actual)).any(dim=1)
    wrong &= (expected == expected) | (actual == actual)  # all NaN bit patterns count as equal
    if not wrong.any():
        return None
    first = int(wrong.nonzero()[0])
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values: element {first} is "
        f"{actual[first].item()!r}, not {expected[first].item()!r}"
    )


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return (
        tensor.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    )


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8).view(len(flat), -1)


def _is_marked(flat: torch.Tensor) -> torch.Tensor:
    """Return the mask of the elements that have the mark of `_unwritten_memory_marked`."""
    if flat.is_floating_point() or flat.is_complex():
        return flat.isnan()
    return flat if flat.dtype == torch.bool else flat == torch.iinfo(flat.dtype).max
