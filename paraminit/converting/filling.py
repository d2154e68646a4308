"""Put a checkpoint's tensors into a lazy model, and record what is left over on either side.

Each of the model's tensors is replaced by a placeholder for the checkpoint tensor, in its saved
dtype. No load hook runs, since the values only go into another file. A tensor that the checkpoint
lacks becomes a placeholder that cannot be read, so an initial value can never reach the new folder.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from paraminit import tape
from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.converting import ties
from paraminit.converting.sources import Tensors, usual_dtype
from paraminit.errors import WeightsError
from paraminit.loading.conversions import is_pretrained
from paraminit.loading.entries import Entry, find_entries
from paraminit.loading.fitting import fitted
from paraminit.loading.four_bit import oriented
from paraminit.loading.matching import Match, match
from paraminit.saving.casting import cast, kept_in_float32
from paraminit.weights import Checkpoint
from paraminit.weights.compared import check_sample

# How many attributes deep the model may be nested in a trainer's module.
_MAX_DEPTH = 4


class Unfilled(Source):
    """The source of a model tensor that got no values. Reading it raises.

    `misfit` is the shape of the checkpoint tensor, if there is one with the wrong shape.
    """

    def __init__(self, entry: Entry, dtype: torch.dtype, misfit: torch.Size | None) -> None:
        self.name, self.shape, self.dtype, self.misfit = entry.name, entry.shape, dtype, misfit

    def read(self, region: Region, out: torch.Tensor) -> None:
        raise WeightsError(
            f"The adapter changes {self.name}, but neither it nor the base model has that tensor "
            f"in the shape {tuple(self.shape)}."
        )

    @staticmethod
    def behind(tensor: torch.Tensor) -> "Unfilled | None":
        """Return the `Unfilled` source that `tensor` is copied from, or None."""
        copies = tape.copies_of(tensor) if tape.is_pending(tensor) else None
        return next((source for source, _ in copies or () if isinstance(source, Unfilled)), None)


@dataclass
class Filled:
    """A lazy model with a checkpoint's tensors.

    Attributes:
        groups: Each group of names that the model's constructor tied to one tensor.
        keys: For each of the model's names, the checkpoint keys that it was made from.
        unused: The checkpoint keys that have no place in the model.
        ignored: The unused keys that the model's class says it does not need.
        left_out: Checkpoint keys that an adapter has made needless.
        retrained: The base model's tensors that an adapter's run has other values for.
        has_new_head: Whether an adapter has given the checkpoint's model another head.
    """

    model: nn.Module
    groups: list[list[str]]
    keys: dict[str, list[str]]
    unused: list[str]
    ignored: set[str]
    left_out: list[str] = field(default_factory=list)
    retrained: list[str] = field(default_factory=list)
    has_new_head: bool = False


def find_prefix(model: nn.Module, label: str, tensors: Tensors) -> str:
    """Return the prefix that a wrapper or a Lightning module added to the model's keys."""
    entries = find_entries(model)
    is_base = is_pretrained(model) and model.base_model is model
    base = f"{model.base_model_prefix}." if is_base else ""

    def score(prefix: str) -> tuple[int, int]:
        """Count the keys that have a place, and those that match a name exactly."""
        inner = under(prefix, tensors)
        exact = sum(key in entries or key.removeprefix(base) in entries for key in inner)
        if exact == len(inner):
            return exact, exact
        return len(inner) - len(_match(model, entries, label, inner).unused), exact

    if all(key in entries for key in tensors):
        return ""
    sizes = Counter(prefix for key in tensors for prefix in _prefixes(key))
    large = [prefix for prefix, size in sizes.items() if size * 5 >= len(tensors)]
    return max(sorted(large, key=len), key=score)


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose keys start with `prefix`, with the prefix removed."""
    return {k.removeprefix(prefix): source for k, source in tensors.items() if k.startswith(prefix)}


def fill(
    model: nn.Module,
    label: str,
    tensors: Tensors,
    dtype: torch.dtype | None,
    padded: Collection[str] = (),
) -> Filled:
    """Replace the lazy model's tensors with placeholders for the checkpoint's `tensors`.

    The `padded` names may be larger in the model. Their saved values get zeros at the end.
    """
    entries = find_entries(model)
    if stored := [name for name, entry in entries.items() if entry.stored]:
        raise ValueError(f"--model keeps {stored[0]} in low-precision storage. Build it plainly.")
    tensors = fitted(Checkpoint(label, tensors), model).tensors
    matched, groups = _match(model, entries, label, tensors), ties.groups_of(entries)
    float32_ids, usual = kept_in_float32(model, dtype), dtype or usual_dtype(tensors.values())
    for names in groups:
        group = [entries[name] for name in names]
        initial = ties.tensor_of(group[0])
        wanted = torch.float32 if id(initial) in float32_ids else dtype
        values: dict[str, torch.Tensor] = {}
        misfit = None
        for entry in group:
            if (found := matched.found.get(entry)) is not None:
                check_sample(found.source)
                tensor = tape.from_source(cast(entry.name, found.source, wanted))
                if tensor.shape == entry.shape or (tensor.shape, entry.shape) == ((1,), ()):
                    values[entry.name] = tensor
                elif entry.name in padded:
                    values[entry.name] = _padded(tensor, entry.shape)
                else:
                    misfit = tensor.shape
        if misfit is not None or not values:
            unfilled_dtype = (wanted or usual) if initial.is_floating_point() else initial.dtype
            values = {names[0]: tape.from_source(Unfilled(group[0], unfilled_dtype, misfit))}
        for name, value in values.items():
            ties.put(entries[name], value)
        for name in names:
            if name not in values:
                ties.put(entries[name], ties.tensor_of(entries[next(iter(values))]))
    groups = [names for names in groups if len(names) > 1]
    ties.tie_equal(model, groups)
    keys = {entry.name: found.keys for entry, found in matched.found.items()}
    return Filled(model, groups, keys, matched.unused, matched.harmless)


def _match(model: nn.Module, entries: dict[str, Entry], label: str, tensors: Tensors) -> Match:
    try:
        checkpoint = oriented(model, entries, Checkpoint(label, tensors), None)
        return match(model, entries, checkpoint, None)
    except WeightsError as error:
        if "rename=" not in str(error):
            raise
        problem = str(error).partition(" Choose with")[0]
        raise WeightsError(f"{problem} Give it the prefix of one with --rename =PREFIX.") from None


def _prefixes(key: str) -> Iterator[str]:
    prefix = ""
    for part in key.split(".")[: _MAX_DEPTH + 1]:
        yield prefix
        if part.isdecimal():
            return
        prefix += f"{part}."


def _padded(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    growth = [size - old for size, old in zip(shape, tensor.shape, strict=True)]
    return nn.functional.pad(tensor, [end for extra in growth[::-1] for end in (0, extra)])
