"""Turn what the caller passes as `weights=` into checked checkpoints.

Opening reads headers and a few values. Only a file that cannot be read by region is read whole.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from paraminit.disk.recovery import recover_before_load
from paraminit.weights import hub
from paraminit.weights.checkpoint import Checkpoint, from_state_dict
from paraminit.weights.folders import CONFIG, read_json, read_quantization
from paraminit.weights.formats import open_file
from paraminit.weights.quantized import dequantized, may_be_quantized
from paraminit.weights.saves import open_folder

_One: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Weights: TypeAlias = _One | Sequence[_One]


def open_weights(weights: Weights, dtype: torch.dtype | None = None) -> list[Checkpoint]:
    """Open each checkpoint in `weights`, with its quantized tensors dequantized to `dtype`.

    The default is the dtype of the checkpoint's other weights.
    """
    return [dequantized(checkpoint, dtype) for checkpoint in open_as_saved(weights)]


def open_as_saved(weights: Weights) -> list[Checkpoint]:
    """Open each checkpoint in `weights`, and leave quantized tensors as codes and scales."""
    items = list(weights) if isinstance(weights, list | tuple) else [weights]
    if not items or "" in items:
        raise ValueError(f"weights={weights!r} names nothing. To load nothing, pass None.")
    return [_open(item) for item in items]


def saved_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the config beside a checkpoint's files, if any. For a Hub model, download it now."""
    if checkpoint.folder is None:
        return None
    if not os.path.lexists(Path(checkpoint.label).expanduser()):
        hub.download_config(checkpoint.label, checkpoint.folder / CONFIG)
    path = checkpoint.folder / CONFIG
    return read_json(path) if path.is_file() else None


def _open(item: object) -> Checkpoint:
    if isinstance(item, Checkpoint):  # opened already, by a caller inside paraminit
        return item
    if isinstance(item, Mapping):
        return from_state_dict(item)
    if not isinstance(item, str | os.PathLike):
        raise TypeError(
            "weights= takes a file, a folder, a Hub model id, a state dict or a list of these, "
            f"not {type(item).__name__}."
        )
    path = Path(item).expanduser()
    # A single file, or an adapter in a subfolder, belongs to the save in its parent folder.
    for folder in (path, path.parent):
        recover_before_load(folder)
    if is_on_hub := not os.path.lexists(path):
        if not (isinstance(item, str) and hub.is_model_id(item)):
            raise FileNotFoundError(f"Cannot load {item}: there is no such file or folder.")
        path = hub.download(item)
    # A link such as `latest` may be pointed elsewhere while the files are being opened.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    checkpoint = open_folder(path) if path.is_dir() else open_file(path)
    checkpoint.label = os.fspath(item)
    checkpoint.folder = path if path.is_dir() else path.parent
    if may_be_quantized(checkpoint):
        if is_on_hub:
            hub.download_config(checkpoint.label, path)
        checkpoint.quantization = read_quantization(checkpoint.folder)
    return checkpoint
