"""Decide what happens to each tensor that only the checkpoint has, or only the model.

A checkpoint tensor without a place in the model is carried over if it belongs to a separate part: a
head, prediction layers, or something that the model's class says to ignore. If it would add to the
model's transformer blocks or to one of its layers, the config is wrong for these weights, and that
is an error. A head that was saved instead of the model's own head is an error too: a tie could fill
the model's head, but the weights were not trained for it.

A model tensor without values stays absent if the model's class says that it is optional. It also
stays absent if the model can do without it, and the *published* checkpoint, which came with the
config, lacks it too. Otherwise it is an error.
"""

import re
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn

from paraminit._compat import hf_saving
from paraminit.converting.filling import Filled, Unfilled
from paraminit.converting.report import listed
from paraminit.converting.ties import tensor_of
from paraminit.errors import WeightsError
from paraminit.loading.conversions import is_pretrained, may_be_missing
from paraminit.loading.entries import Entry, find_entries
from paraminit.loading.heads import HEAD_NAME
from paraminit.modules.holdings import TensorKind
from paraminit.weights.nesting import is_extra_state

# What transformers calls the heads of its classes for tasks.
_TASK_HEAD = re.compile(r"score|classifier|qa_outputs")


def unfilled_in(model: nn.Module) -> dict[str, Unfilled]:
    """Return the model's tensors that got no values, by name."""
    sources = {
        name: Unfilled.behind(tensor_of(entry)) for name, entry in find_entries(model).items()
    }
    return {name: source for name, source in sources.items() if source is not None}


def check(
    filled: Filled,
    label: str,
    outside: list[str],
    lacked_when_published: Callable[[], Collection[str]],
) -> list[str]:
    """Raise if the checkpoint does not fit the model, and return the names that stay absent.

    `outside` has the checkpoint's keys that lie outside the model's prefix.
    """
    model, entries = filled.model, find_entries(filled.model)
    unfilled = unfilled_in(model)
    if misfits := [item for item in dict.fromkeys(unfilled.values()) if item.misfit is not None]:
        shapes = (
            f"{item.name} is {tuple(item.misfit or ())} there and {tuple(item.shape)} in the model"
            for item in misfits
        )
        raise WeightsError(
            f"{label} does not fit {type(model).__name__}: {listed(shapes)}. A rank's file is "
            "missing, or the config is another model's. Name the right one with --model."
        )
    missing = [name for name in unfilled if not _is_optional(model, name)]
    with_values = {path for name in entries.keys() - unfilled.keys() for path in _modules(name)}
    needless = {name for name in missing if _is_loose(entries[name])}
    # A whole module, such as a pooler, may be absent, but not under an adapter's new head. That
    # head may have been trained on the module's random values, which nobody saved.
    if not filled.has_new_head:
        needless |= {name for name in missing if _is_of_absent_module(name, with_values)}
    if needless and len(needless) == len(missing):
        needless &= set(lacked_when_published())
    missing = [name for name in missing if name not in needless]
    unused = [*outside, *(filled.unused if missing else _surplus(filled))]
    if missing or unused:
        problems = [
            f"{len(names)} {what}: {listed(names)}."
            for what, names in (("missing", missing), ("unused", unused))
            if names
        ]
        raise WeightsError(
            f"{label} does not fit {type(model).__name__}. {' '.join(problems)} Name the right "
            "config with --model, match the names with --rename OLD=NEW, or leave tensors out with "
            "--rename NAME=None."
        )
    return list(unfilled)


def check_head(filled: Filled, label: str, is_named: bool) -> None:
    """Raise if the checkpoint has another task's head instead of the model's own.

    `is_named` says that --model chose the model. Otherwise only transformers' task heads count,
    since a checkpoint with its own config may have a custom head on purpose.
    """
    model = filled.model
    if filled.has_new_head or not is_pretrained(model):
        return
    base = f"{model.base_model_prefix}."
    if model.base_model is not model and any(not name.startswith(base) for name in filled.keys):
        return

    def is_head(part: str) -> bool:
        is_any_head = HEAD_NAME.search(part) and part != "pooler"
        return bool(_TASK_HEAD.fullmatch(part) or (is_named and is_any_head))

    unused = (key for key in filled.unused if key not in filled.ignored)
    if heads := [key for key in unused if is_head(key.partition(".")[0])]:
        raise WeightsError(
            f"{label} is not a checkpoint of {type(model).__name__}: it has the head "
            f"{listed(heads)}, and none of that class. Name the config of the trained model with "
            "--model: its `architectures` must have the class, and `id2label` the labels. To leave "
            f"the head out, pass --rename {heads[0].partition('.')[0]}=None."
        )


def dispensable(model: nn.Module, names: Collection[str]) -> list[str]:
    """Return the `names` that a model works without: heads, counters and tensors outside layers."""
    entries = find_entries(model)

    def is_dispensable(name: str) -> bool:
        holding = entries[name].holdings[0]
        is_in_layer = next(holding.module.children(), None) is None
        is_of_head = any(map(HEAD_NAME.search, name.split(".")[:-1]))
        return is_of_head or not (is_in_layer and holding.tensor.is_floating_point())

    return list(filter(is_dispensable, names))


def _is_optional(model: nn.Module, name: str) -> bool:
    """Return whether the model's class says that checkpoints need not have the tensor `name`."""
    if not is_pretrained(model):
        return False
    return may_be_missing({"": model}, name) or not hf_saving.keys_to_save(
        model, {name: torch.empty(1)}
    )


def _is_loose(entry: Entry) -> bool:
    """Return whether the entry is a buffer, or a parameter outside all layers and blocks.

    A mask token is such a parameter.
    """
    holding = entry.holdings[0]
    is_in_layer = next(holding.module.children(), None) is None
    return holding.kind is TensorKind.BUFFER or not (is_in_layer or _is_in_block(entry.name))


def _is_of_absent_module(name: str, with_values: set[str]) -> bool:
    """Return whether `name` is in a module that got no values at all, such as a pooler.

    The module must be more than a single layer, and lie outside the transformer blocks.
    """
    return not _is_in_block(name) and not with_values.issuperset(list(_modules(name))[:-1])


def _surplus(filled: Filled) -> list[str]:
    """Return the unused keys that would add a transformer block or extend a block or a layer."""
    used = {key for keys in filled.keys.values() for key in keys}
    with_place = {path for key in used for path in _modules(key)}

    def is_surplus(key: str) -> bool:
        if new := next((path for path in _modules(key) if path not in with_place), None):
            return _is_in_block(new)
        return f"{key.rpartition('.')[0]}.weight" in used and not is_extra_state(key)

    return [key for key in filled.unused if key not in filled.ignored and is_surplus(key)]


def _modules(name: str) -> Iterator[str]:
    """Return the paths of the modules that contain a tensor, outermost first, without the root."""
    parts = name.split(".")
    return (".".join(parts[:depth]) for depth in range(1, len(parts)))


def _is_in_block(path: str) -> bool:
    """Return whether `path` is inside a numbered module, such as a transformer block."""
    return any(part.isdecimal() for part in path.split("."))
