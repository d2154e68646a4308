"""A checkpoint may store a tied weight under several names, but only with the same values."""

import torch

from paraminit import tape
from paraminit.fill.loading.matching import Found
from paraminit.weights.checkpoint import refuse
from paraminit.weights.compared import Compared
from paraminit.weights.files import FileTensor
from paraminit.weights.identity import read_sample


def tied(label: str, first: Found, second: Found, dtype: torch.dtype) -> Found:
    """`first`, which is compared with `second`, as values of `dtype`, wherever it is read."""
    if _is_one_tensor(first.source, second.source):
        return first
    error = refuse(
        label,
        f"{second.keys[0]} and {first.keys[0]} are one tied weight in the model, but hold "
        "different values. Build the model untied (in transformers, tie_word_embeddings=False, or "
        "let from_pretrained decide inside the block). If the tie is right and one of them is "
        f"stale, drop that one, as with rename={{{first.keys[0]!r}: None}}.",
    )
    if first.source.shape != second.source.shape:
        raise error
    source = Compared([first.source, second.source], dtype, str(error))
    read_sample(source.shape, dtype, source.read)  # most differences show before any other read
    return first._replace(source=source)


def _is_one_tensor(one: tape.Source, other: tape.Source) -> bool:
    if isinstance(one, tape.Recording) and isinstance(other, tape.Recording):
        return one.ref == other.ref
    return one is other or (isinstance(one, FileTensor) and one.has_place_of(other))
