"""A checkpoint stores a tied weight once, so to a model without that tie it seems to lack a head.

That head is not new: the checkpoint's model had it, with the values of the embedding.
"""

import re
from collections.abc import Iterator, Mapping

import torch

from paraminit._compat import hf
from paraminit.fill.loading.adapters import name_in_base
from paraminit.fill.loading.conversions import is_pretrained
from paraminit.fill.loading.matching import Match
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import refuse
from paraminit.weights.opening import saved_config

_TIE = "tie_word_embeddings"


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
        if name and own and _may_have_been_tied(checkpoint, matched, keys[own].endswith(own)):
            yield name, keys[own]


def _in_network(name: str, matched: Match) -> str:
    return name_in_base(name.removeprefix(matched.path))


def _may_have_been_tied(checkpoint: Checkpoint, matched: Match, has_base_prefix: bool) -> bool:
    if (config := saved_config(checkpoint)) is None:
        # Only a model with a head gives its base a prefix, and no other head is stored.
        return has_base_prefix and not matched.stray
    # Older versions of transformers left the setting out when it was true.
    return bool(config.get(_TIE, (config.get("text_config") or {}).get(_TIE, True)))
