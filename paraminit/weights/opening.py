"""From what the caller passes as `weights=` to checked checkpoints. Only headers are read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from paraminit.disk.journal import recover_before_load
from paraminit.weights import hub, zero
from paraminit.weights.checkpoint import Checkpoint, from_state_dict, refuse
from paraminit.weights.distributed import METADATA, open_distributed
from paraminit.weights.files import File
from paraminit.weights.folders import GGUF, USUAL_NAMES, read_index, read_quantization, weight_files
from paraminit.weights.pickles import ZIP_MAGIC, open_pickle
from paraminit.weights.pieces import PIECE, open_pieces
from paraminit.weights.quantized import dequantized, may_be_quantized
from paraminit.weights.safetensors import is_safetensors, open_safetensors

_One: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Weights: TypeAlias = _One | Sequence[_One]


def open_weights(weights: Weights, dtype: torch.dtype | None = None) -> list[Checkpoint]:
    """Quantized tensors give their values in `dtype`, by default that of the other weights."""
    return [dequantized(checkpoint, dtype) for checkpoint in open_as_stored(weights)]


def open_as_stored(weights: Weights) -> list[Checkpoint]:
    items = list(weights) if isinstance(weights, list | tuple) else [weights]
    if not items or "" in items:
        raise ValueError(f"weights={weights!r} names nothing. To load nothing, pass None.")
    return [_open(item) for item in items]


def _open(item: object) -> Checkpoint:
    if isinstance(item, Mapping):
        return from_state_dict(item)
    if not isinstance(item, str | os.PathLike):
        raise TypeError(
            "weights= takes a file, a folder, a Hub model id, a state dict or a list of these, "
            f"not {type(item).__name__}."
        )
    path = Path(item).expanduser()
    for folder in (path, path.parent):  # a file, or an adapter in a subfolder, is its parent's
        recover_before_load(folder)
    if is_on_hub := not os.path.lexists(path):
        if not (isinstance(item, str) and hub.is_model_id(item)):
            raise FileNotFoundError(f"Cannot load {item}: there is no such file or folder.")
        path = hub.download(item)
    # A link such as `latest` may be pointed elsewhere while the shards are being opened.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    checkpoint = _open_folder(path) if path.is_dir() else _open_file(path)
    checkpoint.label = os.fspath(item)
    if may_be_quantized(checkpoint):
        if is_on_hub:
            hub.download_config(checkpoint.label, path)
        checkpoint.quantization = read_quantization(path if path.is_dir() else path.parent)
    return checkpoint


def _open_folder(folder: Path) -> Checkpoint:
    if (folder / METADATA).is_file():
        return open_distributed(folder)
    if not any((folder / name).exists() for name in USUAL_NAMES):
        if (folder / zero.LATEST).is_file():
            return zero.open_zero(zero.latest_save(folder))
        if zero.is_zero_folder(folder):
            return zero.open_zero(folder)
        if any(PIECE.fullmatch(path.name) for path in folder.iterdir()):
            return open_pieces(folder)
    merged = Checkpoint(str(folder), {})
    homes: dict[str, Path] = {}
    for path in weight_files(folder):
        part = _open_file(path)
        for key in part.tensors:
            if homes.setdefault(key, path) != path:
                raise refuse(
                    folder,
                    f"{key} is in both {homes[key].name} and {path.name}, and no index says "
                    "which to use. Name one file, or list several in order.",
                )
        merged.tensors.update(part.tensors)
        merged.notes += part.notes
    return merged


def _open_file(path: Path) -> Checkpoint:
    if PIECE.fullmatch(path.name):
        raise refuse(path, "it holds one rank's pieces of the tensors. Name its folder.")
    return _open_index(path) if path.suffix == ".json" else _open_tensors(File(path))


def _open_tensors(file: File) -> Checkpoint:
    if file.head.startswith(b"GGUF"):
        raise refuse(file.path, GGUF)
    is_named_so = file.path.suffix == ".safetensors" and not file.head.startswith(ZIP_MAGIC)
    return open_safetensors(file) if is_named_so or is_safetensors(file) else open_pickle(file)


def _open_index(index: Path) -> Checkpoint:
    merged, pinned = Checkpoint(str(index), {}), File(index)
    for name, keys in read_index(index).items():
        if not (index.parent / name).exists():
            raise refuse(index, f"its shard {name} is missing.")
        shard = _open_tensors(File(index.parent / name))
        if absent := [key for key in keys if key not in shard.tensors]:
            raise refuse(index, f"it places {absent[0]} in {name}, which has no such tensor.")
        # As in `from_pretrained`, a tensor that the index leaves out still counts.
        for key, source in shard.tensors.items():
            merged.tensors.setdefault(key, source)
        merged.tensors.update({key: shard.tensors[key] for key in keys})
        merged.notes += shard.notes
    # A save removes the index before it touches a shard, so these are all of one save.
    if not pinned.is_at_its_path():
        raise refuse(index, "it was saved over while it was being opened. Load it again.")
    return merged
