"""Check that the keys which go into one tensor of the model have the same values."""

import torch

from paraminit import tape
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.loading.entries import Found
from paraminit.weights.checkpoint import load_error
from paraminit.weights.compared import Compared
from paraminit.weights.files import FileTensor
from paraminit.weights.identity import read_sample


def tied(label: str, first: Found, second: Found, dtype: torch.dtype) -> Found:
    """Return `first`, changed so that each read raises if `second` differs from it in `dtype`."""
    error = load_error(
        label,
        f"{second.keys[0]} and {first.keys[0]} are one tied weight in the model, but hold "
        "different values. Build the model untied (in transformers, tie_word_embeddings=False, or "
        "let from_pretrained decide inside the block). If the tie is right and one of them is "
        f"stale, drop that one, as with rename={{{first.keys[0]!r}: None}}.",
    )
    return _compared(first, second, dtype, error)


def repeated(label: str, name: str, first: Found, second: Found) -> Found:
    """Like `tied`, for two keys that both map to the same `name` in the model."""
    error = load_error(
        label,
        f"{first.keys[0]} and {second.keys[0]} both stand for {name}, but hold different values. "
        f"Drop one of them, as with rename={{{second.keys[0]!r}: None}}.",
    )
    found = _compared(first, second, first.source.dtype, error)
    return found._replace(keys=[*first.keys, *second.keys])


def _compared(first: Found, second: Found, dtype: torch.dtype, error: WeightsError) -> Found:
    if _is_one_tensor(first.source, second.source):
        return first
    if first.source.shape != second.source.shape:
        raise error
    source = Compared([first.source, second.source], dtype, str(error))
    read_sample(source.shape, dtype, source.read)  # most differences show before any other read
    return first._replace(source=source)


def _is_one_tensor(one: Source, other: Source) -> bool:
    """Return whether both sources are known to be the same tensor, without reading them."""
    if isinstance(one, tape.Recording) and isinstance(other, tape.Recording):
        return one.ref == other.ref
    return one is other or (isinstance(one, FileTensor) and one.has_place_of(other))
