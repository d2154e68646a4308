"""Account for every tensor of a model and of its checkpoints, before any is loaded.

With `strict=True` every tensor must have a partner on the other side. By default a whole head or
adapter may be new, and a whole head may be left out. With `strict=False` any tensor may lack a
partner.
"""

import re
from collections.abc import Sequence, Set
from typing import NamedTuple

from torch import nn

from paraminit import tape
from paraminit.errors import WeightsError
from paraminit.loading.adapter_settings import check_adapter_settings
from paraminit.loading.adapters import Adapters, name_in_base
from paraminit.loading.conversions import is_pretrained, may_be_missing
from paraminit.loading.entries import Entry
from paraminit.loading.heads import ModelPart, Shape, Side
from paraminit.loading.lost_ties import check_head_is_new, check_no_tie_is_lost
from paraminit.loading.matching import Match, networks_in
from paraminit.managed.laziness import some_of
from paraminit.ranks.dtensor import local
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error

NAMES_SHOWN = 20


class Accounts(NamedTuple):
    """The outcome of matching one call's checkpoints to a model, which `check` judges.

    Attributes:
        given: The model's names for which a checkpoint of this call has a tensor, of any shape.
        loaded: The model's names that get values in this call, also through a tie.
        earlier: The model's names that got their values from a checkpoint before this call.
        missing: The model's names that get no values in this call, except those that a load hook or
            `on_mismatch="init"` excuses and, unless `strict=True`, those in `earlier`.
    """

    model: nn.Module
    entries: dict[str, Entry]
    matches: Sequence[tuple[Checkpoint, Match]]
    given: Set[str]
    loaded: Set[str]
    earlier: Set[str]
    missing: list[str]

    @property
    def stray(self) -> list[str]:
        """The unused keys of all checkpoints, except the harmless ones."""
        return [key for _, matched in self.matches for key in matched.stray]


def check(books: Accounts, strict: bool | None) -> None:
    """Raise if the model and its checkpoints differ by more than `strict` allows."""
    if strict:
        _refuse(books.missing, books.stray, "Match them with rename=, or pass strict=False.")
    elif strict is None:
        new = _new_parts(books)
        _check_only_heads_and_adapters_differ(books, new)
        _check_heads_are_new(books, [part for part, _ in new if part.is_head])
    if strict is not False:
        for checkpoint, matched in books.matches:
            check_adapter_settings(books.model, checkpoint, matched, books.loaded)


def _check_heads_are_new(books: Accounts, heads: list[ModelPart]) -> None:
    """Raise if a head may be missing because it was tied, or because a rank's file is lost."""
    entries = books.entries
    shapes = {name: entries[name].shape for name in books.missing if name in entries}
    for checkpoint, matched in books.matches:
        if heads and checkpoint.may_lack_files:
            raise load_error(
                checkpoint.label,
                f"it has no {some_of(heads[0].tensors)}, and nothing shows whether the last rank's "
                "file is missing. Add that file, or if the head is new, pass strict=False.",
            )
        check_no_tie_is_lost(checkpoint, matched, shapes)
        for head in heads:
            tensors = [entries[name] for name in head.tensors if name in entries]
            check_head_is_new(checkpoint, matched, tensors)


def _check_only_heads_and_adapters_differ(
    books: Accounts, new: list[tuple[ModelPart, tuple[Shape, ...]]]
) -> None:
    left = [pair for matching in books.matches for pair in _left_parts(*matching)]
    missing = [name for part, _ in new if not part.is_head for name in part.tensors]
    unused = [key for part, _ in left if not part.is_head for key in part.tensors]
    advice = (
        "Only a whole head or adapter may be new, and only a whole head may be left out. Check the "
        "model's config, match the names with rename=, or pass strict=False to load what fits."
    )
    # A new head with the shapes of one that is left out is the same layer under another name.
    old_names = {shapes: part for part, shapes in left if part.is_head}
    for part, shapes in new:
        if part.is_head and (old := old_names.get(shapes)):
            missing, unused = [*missing, *part.tensors], [*unused, *old.tensors]
            advice = (
                f"{old.name} has the shapes of {part.name}. If they are the same, pass "
                f"rename={{{old.name!r}: {part.name!r}}}, and if not, "
                f"rename={{{old.name!r}: None}} or strict=False."
            )
    _refuse(missing, unused, advice)


def _refuse(missing: list[str], unused: list[str], advice: str) -> None:
    problems = [
        f"{len(names)} {what}: {some_of(names, NAMES_SHOWN)}."
        for what, names in (("missing", missing), ("unused", unused))
        if names
    ]
    if problems:
        raise WeightsError(f"The weights and the model differ. {' '.join(problems)} {advice}")


def _new_parts(books: Accounts) -> list[tuple[ModelPart, tuple[Shape, ...]]]:
    """Group the model's missing names into parts, and return each part with its shapes.

    An adapter that no checkpoint has anything of is left out, since it may be new. The missing
    tensors of partly loaded adapters form the last part.
    """
    if not books.missing:
        return []
    adapters, networks = Adapters(books.model), networks_in(books.model)
    known = books.given | books.earlier
    partly_loaded = {adapters.owner(name) for name in known}
    # If only an adapter is loaded, the base model's tensors that have values are not missing. An
    # adapter's checkpoint has no tensor of the base's transformer blocks, except perhaps biases.
    of_blocks = (name for name in books.given if re.search(r"\.\d+\..*(?<!bias)$", name))
    is_only_adapter = any(map(adapters.owner, books.given)) and all(
        adapters.owner(name) or adapters.is_copy(name) or adapters.is_never_saved(name)
        for name in of_blocks
    )
    missing, of_adapters = [], []
    for name in books.missing:
        if owner := adapters.owner(name):
            if owner in partly_loaded:
                of_adapters.append(name)
        elif not (adapters.is_never_saved(name) or may_be_missing(networks, name)):
            entry = books.entries.get(name)
            has_values = entry and not tape.is_pending(local(entry.holdings[0].tensor))
            if not (is_only_adapter and has_values):
                missing.append(name)
    entries = {name: e for name, e in books.entries.items() if not adapters.owner(name)}
    # An adapter's loaded copy of a module says nothing about the original, which may be a new head.
    lacking = {name.partition(".modules_to_save.")[0] for name in missing}
    copied = {name.partition(".modules_to_save.")[0] for name in entries if adapters.is_copy(name)}
    copied -= lacking

    def plain(name: str) -> str:
        return name_in_base(name) if name.partition(".original_module.")[0] in copied else name

    shapes = {
        plain(name): tuple(entry.shape)
        for name, entry in entries.items()
        if name.partition(".modules_to_save.")[0] not in copied
    }
    missing, known = list(map(plain, missing)), set(map(plain, known))
    shapes |= {name: () for name in missing if name not in shapes}  # extra state
    bases = [
        path if network.base_model is network else f"{path}{network.base_model_prefix}."
        for path, network in networks.items()
        if is_pretrained(network)
    ]
    side = Side(shapes, known & shapes.keys(), list(filter(None, bases)), is_ordered=True)
    parts = [*side.parts(missing), ModelPart("", of_adapters, is_head=False)]
    return [(part, _shapes_of(part, side)) for part in parts]


def _left_parts(
    checkpoint: Checkpoint, matched: Match
) -> list[tuple[ModelPart, tuple[Shape, ...]]]:
    """Group a checkpoint's stray keys into parts, and return each part with its shapes."""
    if not (stray := [key for key in matched.stray if key not in matched.beside]):
        return []
    shapes = dict.fromkeys(stray, ()) | {k: tuple(s.shape) for k, s in checkpoint.tensors.items()}
    used = checkpoint.tensors.keys() - set(matched.unused)
    side = Side(shapes, used, _base_prefixes(used, matched.network))
    of_adapters = list(filter(Adapters.is_named_so, stray))
    others = [k for k in stray if not (Adapters.is_named_so(k) or _is_counter(checkpoint, k))]
    parts = [*side.parts(others), ModelPart("", of_adapters, is_head=False)]
    return [(part, _shapes_of(part, side)) for part in parts]


def _base_prefixes(keys: Set[str], network: nn.Module) -> list[str]:
    """Return the prefixes under which `keys` have a transformers model's base model.

    A wrapper may have the same name as the base model, so the longest match counts.
    """
    if not is_pretrained(network):
        return []
    pattern = re.compile(rf"(.*\.)?{re.escape(str(network.base_model_prefix))}\.")
    return list({match[0] for key in keys if (match := pattern.match(key))})


def _is_counter(checkpoint: Checkpoint, key: str) -> bool:
    """Return whether `key` looks like a step, a loss or a generator's state.

    Scripts save such values among the weights, with no prefix.
    """
    if "." in key or (source := checkpoint.tensors.get(key)) is None:
        return False
    is_of_layer = key in ("weight", "bias")
    return not is_of_layer and (source.shape.numel() == 1 or not source.dtype.is_floating_point)


def _shapes_of(part: ModelPart, side: Side) -> tuple[Shape, ...]:
    return tuple(sorted(side.shapes.get(name, ()) for name in part.tensors))
