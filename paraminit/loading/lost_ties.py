"""A checkpoint stores a tied weight once, so to a model without that tie it seems to lack a head.

That head is not new: the checkpoint's model had it, with the values of the embedding. A file's
header, or the table of a transformers class with the config beside the file, may record the tie.

Without a record, a head is new unless a tie explains all that is missing. A tie explains a matrix
in the shape of the token embedding or of another head. It explains no bias and no further matrix,
which would have been stored, unless the checkpoint lists the head among its modules: then the whole
layer was shared. Where a tie and a new head look the same, the caller has to say which is meant.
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
from paraminit.weights.checkpoint import refuse
from paraminit.weights.opening import saved_config

_TIE = "tie_word_embeddings"
_TOKEN_TABLE = re.compile(r"emb|tok|word|vocab|\bwte\b", re.IGNORECASE)
# A head predicts tokens or labels, and never what these tables are indexed by.
_OTHER_TABLE = re.compile(
    r"(?<![a-z])(pos|position(s|al)?|w?pe|types?|seg(ment)?s?|time(step)?s?|rel(ative)?)(?![a-z])"
    r"|^pos(ition)?emb",
    re.IGNORECASE,
)


def check_no_tie_is_lost(
    checkpoint: Checkpoint, matched: Match, missing: Mapping[str, torch.Size]
) -> None:
    """`missing` has the shapes of the model's tensors that get no values."""
    for name, key in _lost_ties(checkpoint, matched, list(missing)):
        # The embedding may be larger in the model, if it is loaded in part.
        shapes = [entry.shape for entry, found in matched.found.items() if key in found.keys]
        shapes += [checkpoint.tensors[key].shape] if key in checkpoint.tensors else []
        if missing[name] not in shapes:
            continue
        raise refuse(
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
    sides = [each.rpartition(".")[0] if has_more else each for each in (name, twin)]
    tie = " = ".join(re.sub(r"\.(\d+)\b", r"[\1]", f"model.{each}") for each in sides)
    raise refuse(
        checkpoint.label,
        f"it has no {name}, which has the shape of {twin}, and nothing says whether the two were "
        f"tied. If they were, tie them in the model before loading ({tie}). "
        "If the head is new, pass strict=False.",
    )


def _twin_of(
    matrix: Entry, head: list[Entry], checkpoint: Checkpoint, matched: Match
) -> str | None:
    """The matrix of a loaded embedding or head whose tie explains all of `matrix`'s layer."""
    layer, needed = _layer_of(matrix), _parameters_beside(matrix, head)
    # `state_dict()` lists its modules. An embedding is a twin even if the head is not listed, since
    # a model may compute its logits from the embedding, with no module for the head.
    modules = [plain_name(prefix) for prefix in checkpoint.versions or () if prefix]
    is_listed = any(f".{each}".endswith(f".{_in_network(layer, matched)}.") for each in modules)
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
    """The keys of the parameters of `matrix`'s layer, its own included."""
    layer = _layer_of(matrix)
    return {each.key for each in entries if _layer_of(each) == layer and _is_parameter(each)}


def _layer_of(entry: Entry) -> str:
    return entry.name.rpartition(".")[0]


def _is_parameter(entry: Entry) -> bool:
    return entry.holdings[0].kind is TensorKind.PARAMETER


def _lost_ties(
    checkpoint: Checkpoint, matched: Match, missing: list[str]
) -> Iterator[tuple[str, str]]:
    """Each missing name, and the stored key that has its values."""
    if not missing:
        return
    names = {_in_network(name, matched): name for name in missing if name.startswith(matched.path)}
    for left_out, key in checkpoint.tied.items():
        yield from ((names[own], key) for own in names if f".{left_out}".endswith(f".{own}"))
    if not is_pretrained(matched.network):
        return
    keys = {_in_network(entry.name, matched): each.keys[0] for entry, each in matched.found.items()}
    # Both sides of the class's table are patterns.
    for follower, leader in (getattr(matched.network, hf.TIED_KEYS, None) or {}).items():
        name = next((names[own] for own in names if re.match(follower, own)), None)
        own = next((own for own in keys if re.match(leader, own)), None)
        if name and own and _may_have_been_tied(checkpoint, keys[own].endswith(own)):
            yield name, keys[own]


def _in_network(name: str, matched: Match) -> str:
    return name_in_base(name.removeprefix(matched.path))


def _may_have_been_tied(checkpoint: Checkpoint, has_base_prefix: bool) -> bool:
    if (config := saved_config(checkpoint)) is None:
        return has_base_prefix  # only a model with a head gives its base a prefix
    # Older versions of transformers left the setting out when it was true.
    return _stated_tie(config) is not False


def _stated_tie(config: Mapping[str, Any]) -> bool | None:
    stated = config.get(_TIE, (config.get("text_config") or {}).get(_TIE))
    return None if stated is None else bool(stated)
