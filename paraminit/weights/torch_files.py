"""Open a `torch.save` file, by region wherever that gives the same values as `torch.load`."""

from collections.abc import Mapping
from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import whole
from paraminit.errors import WeightsError
from paraminit.weights import nesting
from paraminit.weights.checkpoint import Checkpoint, from_leaves
from paraminit.weights.codes import read_box
from paraminit.weights.files import File
from paraminit.weights.pickles import ZIP_MAGIC, read_whole
from paraminit.weights.rank_files import is_sharded, open_rank_files
from paraminit.weights.safe_unpickle import Inert, SavedTensor, find_inside, load_inert


def open_torch_file(file: File) -> Checkpoint:
    try:
        state = load_inert(file) if file.head.startswith(ZIP_MAGIC) else None
    except WeightsError:
        state = None  # torch may be able to read it, and otherwise `read_whole` says why not
    if not isinstance(state, Mapping):
        return read_whole(file)
    leaves = nesting.leaves(state)
    if any(map(is_sharded, leaves.values())):
        return open_rank_files(file.path, [file])
    return from_inert(str(file.path), state) or read_whole(file)


def from_inert(label: str, state: Mapping[Any, Any]) -> Checkpoint | None:
    """Make a checkpoint from the result of `load_inert`.

    Return None if a part of the model may be inside an object that only its class can rebuild.
    """
    leaves = nesting.leaves(state)
    checkpoint = from_leaves(label, leaves, _source_of)
    # These are the top-level keys, such as "state_dict", under which the model's tensors lie.
    model_keys = {
        place[0] for place, value in leaves.items() if place[1:] and isinstance(value, SavedTensor)
    }
    model_keys &= nesting.HOLDERS
    for place, value in leaves.items():
        is_extra_state = nesting.is_extra_state(place[-1])
        if is_extra_state and find_inside(value, Inert):
            return None
        if isinstance(value, Inert) and _hides_tensors(value):
            # An object beside the model's own dict belongs to the trainer, as Lightning's
            # hyperparameters do, and can be skipped.
            if not model_keys or place[0] in model_keys:
                return None
            checkpoint.notes.append(f"{'.'.join(place)} is a {value.name}, and was not read.")
    with torch_ops.plain_torch():
        checkpoint.extra_state = _with_values(checkpoint.extra_state)
    checkpoint.versions = nesting.versions(state)
    return checkpoint


def _source_of(key: str, value: Any) -> Any:
    return value.source() if isinstance(value, SavedTensor) else None


def _hides_tensors(value: Inert) -> bool:
    """Return whether an object contains a tensor, or is a special tensor itself.

    Sparse, quantized and meta tensors each have a `_rebuild` function of their own.
    """
    return value.name.startswith("torch._utils._rebuild") or bool(find_inside(value, SavedTensor))


def _with_values(value: Any) -> Any:
    """Return `value` with each `SavedTensor` in it read into a real tensor.

    This is for extra state, which is small, and which modules keep just as they get it.
    """
    if isinstance(value, SavedTensor):
        return read_box(value.source(), whole(value.view.shape), value.dtype)
    if isinstance(value, dict):
        return type(value)((key, _with_values(item)) for key, item in value.items())
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)(map(_with_values, value))
    return value
