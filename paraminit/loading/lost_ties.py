"""Detect a head that seems new only because the checkpoint's model had it tied.

A checkpoint saves a tied weight once, so to a model without that tie it seems to lack a head. That
head is not new: the checkpoint's model had it, with the values of the embedding. The tie may be
recorded in a file's header, or in a transformers class's table together with the saved config.

Without such a record, a head is new unless a tie explains all its missing tensors. A tie explains a
matrix with the shape of the token embedding or of another head, which is then called its twin. A
tie explains no bias and no further matrix, since these would have been saved. The exception is a
head that the checkpoint lists among its modules: then the whole layer was shared. Where a tie and a
new head look the same, the caller has to say which is meant.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from paraminit._compat import hf
from paraminit.loading.adapters import name_in_base
from paraminit.loading.conversions import is_pretrained
from paraminit.loading.entries import Entry
from paraminit.loading.heads import HEAD_NAME
from paraminit.loading.matching import Match
from paraminit.modules.holdings import TensorKind
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error
from paraminit.weights.opening import saved_config

_TIE = "tie_word_embeddings"
_TOKEN_TABLE = re.compile(r"emb|tok|word|vocab|\bwte\b", re.IGNORECASE)
# These name embeddings of positions, types and the like. A head predicts tokens or labels, so it is
# never tied to such a table.
_OTHER_TABLE = re.compile(
    r"(?<![a-z])(pos|position(s|al)?|w?pe|types?|seg(ment)?s?|time(step)?s?|rel(ative)?)(?![a-z])"
    r"|^pos(ition)?emb",
    re.IGNORECASE,
)


def check_no_tie_is_lost(
    checkpoint: Checkpoint, matched: Match, missing: Mapping[str, torch.Size]
) -> None:
    """Raise if there is a record that a missing tensor was tied to one that the checkpoint has.

    `missing` has the shapes of the model's tensors that get no values.
    """
    for name, key in _lost_ties(checkpoint, matched, list(missing)):
        # The embedding may be larger in the model, if it is loaded in part.
        shapes = [entry.shape for entry, found in matched.found.items() if key in found.keys]
        if key in checkpoint.tensors:
            shapes.append(checkpoint.tensors[key].shape)
        if missing[name] not in shapes:
            continue
        raise load_error(
            checkpoint.label,
            f"it has no {name}, as when that was tied to {key}, but the model does not tie them. "
            f"Build the model tied (in transformers, {_TIE}=True), and untie it after loading if "
            "you need to. To start from a new head instead, pass strict=False.",
        )


def check_head_is_new(checkpoint: Checkpoint, matched: Match, head: list[Entry]) -> None:
    """Raise if the tensors of `head`, which get no values, may have been left out for a tie."""
    matrices = [entry for entry in head if len(entry.shape) > 1 and _is_parameter(entry)]
    followers = getattr(matched.network, hf.TIED_KEYS, None) or ()
    names = [_in_network(entry.name, matched) for entry in matrices]
    if any(re.match(follower, name) for follower in followers for name in names):
        return  # `check_no_tie_is_lost` has better evidence
    twins = [_twin_of(entry, head, checkpoint, matched) for entry in matrices]
    if not (twins and all(twins)) or _stated_tie(saved_config(checkpoint) or {}) is False:
        return
    name, twin = matrices[0].name, twins[0] or ""
    has_more = len(_parameters_beside(matrices[0], head)) > 1
    sides = [side.rpartition(".")[0] if has_more else side for side in (name, twin)]
    tie = " = ".join(re.sub(r"\.(\d+)\b", r"[\1]", f"model.{side}") for side in sides)
    raise load_error(
        checkpoint.label,
        f"it has no {name}, which has the shape of {twin}, and nothing says whether the two were "
        f"tied. If they were, tie them in the model before loading ({tie}). "
        "If the head is new, pass strict=False.",
    )


def _twin_of(
    matrix: Entry, head: list[Entry], checkpoint: Checkpoint, matched: Match
) -> str | None:
    """Return the name of a loaded matrix whose tie would explain all of `matrix`'s layer."""
    layer, needed = _layer_of(matrix), _parameters_beside(matrix, head)
    # The metadata of a `state_dict()` lists its modules. An embedding is a twin even if the head is
    # not listed, since a model may compute its logits from the embedding, without a head module.
    modules = [plain_name(prefix) for prefix in checkpoint.versions or () if prefix]
    is_listed = any(f".{module}".endswith(f".{_in_network(layer, matched)}.") for module in modules)
    is_bare = needed == {matrix.key}
    may_share_a_head = is_listed or (is_bare and not modules)
    for entry, found in matched.found.items():
        if matrix.shape not in (entry.shape, found.source.shape):
            continue
        if is_bare and _is_token_table(entry, matrix):
            return entry.name
        is_head = any(map(HEAD_NAME.search, _layer_of(entry).split(".")))
        if is_head and may_share_a_head and needed <= _parameters_beside(entry, matched.found):
            return entry.name
    return None


def _is_token_table(entry: Entry, head: Entry) -> bool:
    """Return whether `entry` looks like the token embedding, to which `head` could be tied."""
    module = entry.holdings[0].module
    is_of_layer = entry.key == "weight"
    name = _layer_of(entry).rpartition(".")[2] if is_of_layer else entry.key
    if len(entry.shape) != 2 or isinstance(module, nn.Linear) or _OTHER_TABLE.search(name):
        return False
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    # Only names show the use of a bare parameter, or of a layer of the user's own class.
    names = entry.name, type(module).__name__ if is_of_layer else ""
    return any(map(_TOKEN_TABLE.search, names)) or (not is_of_layer and "lm_head" in head.name)


def _parameters_beside(matrix: Entry, entries: Iterable[Entry]) -> set[str]:
    """Return the keys of the parameters in `matrix`'s layer, including that of `matrix`."""
    layer = _layer_of(matrix)
    return {entry.key for entry in entries if _layer_of(entry) == layer and _is_parameter(entry)}


def _layer_of(entry: Entry) -> str:
    return entry.name.rpartition(".")[0]


def _is_parameter(entry: Entry) -> bool:
    return entry.holdings[0].kind is TensorKind.PARAMETER


def _lost_ties(
    checkpoint: Checkpoint, matched: Match, missing: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield each missing name that is recorded as tied, with the key that has its values."""
    if not missing:
        return
    names = {_in_network(name, matched): name for name in missing if name.startswith(matched.path)}
    for left_out, key in checkpoint.tied.items():
        yield from ((names[inner], key) for inner in names if f".{left_out}".endswith(f".{inner}"))
    if not is_pretrained(matched.network):
        return
    keys = {
        _in_network(entry.name, matched): found.keys[0] for entry, found in matched.found.items()
    }
    # The class's table maps a pattern of tied names to a pattern of the name that they share.
    for follower, leader in (getattr(matched.network, hf.TIED_KEYS, None) or {}).items():
        name = next((names[inner] for inner in names if re.match(follower, inner)), None)
        inner = next((inner for inner in keys if re.match(leader, inner)), None)
        if name and inner and _may_have_been_tied(checkpoint, keys[inner].endswith(inner)):
            yield name, keys[inner]


def _in_network(name: str, matched: Match) -> str:
    """Return a model's `name` relative to the checkpoint's network, and without PEFT's parts."""
    return name_in_base(name.removeprefix(matched.path))


def _may_have_been_tied(checkpoint: Checkpoint, has_base_prefix: bool) -> bool:
    """Return whether the saved model may have had its head tied to its embedding."""
    if (config := saved_config(checkpoint)) is None:
        return has_base_prefix  # only a model with a head gives its base a prefix
    # Older versions of transformers left the setting out when it was true.
    return _stated_tie(config) is not False


def _stated_tie(config: Mapping[str, Any]) -> bool | None:
    """Return the config's `tie_word_embeddings`, or None if the config does not have it."""
    stated = config.get(_TIE, (config.get("text_config") or {}).get(_TIE))
    return None if stated is None else bool(stated)
