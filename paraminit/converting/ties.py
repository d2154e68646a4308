"""Keep the names that share a tensor in a model tied only if their saved values are equal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from paraminit import tape
from paraminit.base.source import Source
from paraminit.loading.entries import Entry, find_entries
from paraminit.modules.holdings import TensorKind
from paraminit.ranks import launcher
from paraminit.weights.compared import common_dtype, have_equal_values
from paraminit.weights.files import FileTensor


def tensor_of(entry: Entry) -> torch.Tensor:
    holding = entry.holdings[0]
    return getattr(holding.module, holding.key)


def put(entry: Entry, tensor: torch.Tensor) -> None:
    """Make `tensor` the entry's parameter or buffer, whatever its shape and dtype."""
    holding = entry.holdings[0]
    if holding.kind is TensorKind.PARAMETER and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(holding.module, holding.key, tensor)


def groups_of(entries: Mapping[str, Entry]) -> list[list[str]]:
    """Return the entries' names, grouped by the tensor that they share."""
    groups = defaultdict(list)
    for name, entry in entries.items():
        groups[id(tensor_of(entry))].append(name)
    return list(groups.values())


def tie_equal(model: nn.Module, groups: list[list[str]]) -> None:
    """Within each group, give the names that have equal values one tensor."""
    entries = find_entries(model)
    for names in groups:
        distinct: list[torch.Tensor] = []
        for name in names:
            if name not in entries:
                continue
            entry = entries[name]
            tensor = tensor_of(entry)
            equal = next((other for other in distinct if are_equal(other, tensor)), None)
            if equal is None:
                distinct.append(tensor)
            else:
                put(entry, equal)


def parted(
    tensors: Mapping[str, torch.Tensor], saved: Mapping[str, Source]
) -> Iterator[tuple[str, str]]:
    """Yield each pair of names that are tied in `tensors`, but have different `saved` values."""
    first_names: dict[int, str] = {}
    for name in tensors:
        if name not in saved:
            continue
        if (first := first_names.setdefault(id(tensors[name]), name)) != name:
            values = tape.from_source(saved[first]), tape.from_source(saved[name])
            if not are_equal_but_for_dtype(*values):
                yield first, name


def are_equal_but_for_dtype(first: torch.Tensor, second: torch.Tensor) -> bool:
    dtype = common_dtype(first, second)
    return are_equal(first.to(dtype), second.to(dtype))


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second or first.shape != second.shape or first.dtype != second.dtype:
        return first is second
    if _are_one_in_their_file(first, second):
        return True
    sources = tape.source_of(first), tape.source_of(second)
    with tape.replaying(launcher.default_threads()):
        return have_equal_values(*sources, first.dtype)


def _are_one_in_their_file(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether both tensors read the same saved bytes, which proves them equal."""
    ones, others = tape.copies_of(first), tape.copies_of(second)
    if not (ones and others and len(ones) == len(others)):
        return False
    return all(
        place == other_place
        and (one is other or (isinstance(one, FileTensor) and one.has_place_of(other)))
        for (one, place), (other, other_place) in zip(ones, others, strict=True)
    )
