"""Find the save in a folder.

A folder may hold several: `Trainer` writes one model in two formats, and people save a final model
beside an earlier checkpoint. File names and dates cannot tell these cases apart, so all saves are
opened, and a few values of each tensor are compared. If they differ, the caller has to name one. If
not, the first in the order of `_saves_in` is taken, and its other values are compared when read.

A published model often has safetensors and a pickle of an older date. Its libraries read only the
safetensors, so these are taken, and the pickle's values are not compared.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.weights import distributed, folders, rank_files, zero
from paraminit.weights.checkpoint import Checkpoint, load_error
from paraminit.weights.compared import Compared, common_dtype
from paraminit.weights.files import File
from paraminit.weights.formats import open_file, open_files
from paraminit.weights.identity import read_sample
from paraminit.weights.nesting import HOLDERS
from paraminit.weights.pickles import ZIP_MAGIC
from paraminit.weights.pieces import PIECE, open_pieces

# Accelerate, and so `Trainer`, saves the first model under FSDP with these names: as one file, as a
# distributed checkpoint, or as a file for each rank.
_FSDP_FILE, _FSDP_FOLDER = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
_FSDP_RANK = re.compile(r"pytorch_model_fsdp(_0)?_rank\d+\.bin")
_OTHER_MODELS = re.compile(r"(pytorch_)?model(_fsdp)?_[1-9]\d*(_rank\d+)?(\.\w+)?")
# Two saves of one model may differ in these parts of a key: the wrappers' names, and the parts that
# PEFT leaves out when it saves an adapter.
_NOT_IN_EVERY_FORMAT = HOLDERS | {"default", "modules_to_save"}
# This matches `base_layer` only just before a base weight's name. In the name of an adapter's
# tensor these parts must stay, since they tell nested adapters apart.
_AROUND_BASE_WEIGHT = re.compile(r"(base_layer\.)+(?=[^.]+$)")
_DIFFERS = "{} has different values in them"


class _Save(NamedTuple):
    """A save that a folder seems to contain: its name in messages, and a function that opens it."""

    name: str
    open: Callable[[], Checkpoint]


def open_folder(folder: Path) -> Checkpoint:
    """Open the preferred save in `folder`. Raise if another save there has different weights."""
    names = sorted(path.name for path in folder.iterdir())
    if not (saves := list(_saves_in(folder, names))):
        raise folders.no_weights(folder, names)
    name, checkpoint = saves[0].name, saves[0].open()
    for other_name, other in _others(saves[1:], checkpoint.notes):
        if not _has_weights(checkpoint) or _has_emptied(checkpoint, other):
            name, checkpoint = other_name, other
            continue
        if _is_passed_over(name, other_name, names):
            checkpoint.notes.append(
                f"{name} was read, and not {other_name}, as by from_pretrained."
            )
            continue
        if cause := _difference(checkpoint, other):
            raise _two_saves(folder, name, other_name, cause)
        if _is_more_precise(other, checkpoint):
            checkpoint.notes.append(f"{name} was read. {other_name} has more precise weights.")
        for key, one, twin in _pairs(checkpoint, other):
            if one.shape == twin.shape:
                error = _two_saves(folder, name, other_name, _DIFFERS.format(key))
                checkpoint.tensors[key] = Compared([one, twin], common_dtype(one, twin), str(error))
    if others := [file for file in names if _OTHER_MODELS.fullmatch(file)]:
        if name in folders.MODEL_NAMES or name.startswith("pytorch_model_fsdp"):
            checkpoint.notes.append(f"{name} was read, and not the models {', '.join(others)}.")
    adapters = [file for file in folders.ADAPTER_NAMES if file in names]
    if adapters and name in folders.MODEL_NAMES:
        checkpoint.adapter = folder / adapters[0]
    return checkpoint


def _is_passed_over(name: str, other: str, names: list[str]) -> bool:
    """Return whether `from_pretrained` takes the safetensors `name` over the pickle `other`."""
    is_usual = {name, other} <= {*folders.MODEL_NAMES, *folders.ADAPTER_NAMES}
    has_config = folders.CONFIG in names or folders.ADAPTER_CONFIG in names
    return is_usual and has_config and ".safetensors" in name and ".bin" in other


def _two_saves(folder: Path, first: str, second: str, cause: str) -> WeightsError:
    return load_error(
        folder,
        f"it holds two saves, {first} and {second}, and {cause}. Name the one that you mean, or "
        "move the other away.",
    )


def _saves_in(folder: Path, names: list[str]) -> Iterator[_Save]:
    """Yield each save that the file names suggest, in the order of preference."""

    def file(name: str) -> _Save:
        return _Save(name, partial(open_file, folder / name))

    for metadata in distributed.metadata_files(folder, names):
        yield _Save(metadata[0].name, partial(distributed.open_distributed, metadata))
    usual = [name for name in folders.MODEL_NAMES if name in names]
    usual = usual or [name for name in folders.ADAPTER_NAMES if name in names]
    # A pickle from before 2020 would be read whole, only to find that it was converted since.
    yield from map(file, [*usual[:1], *(name for name in usual[1:] if not _is_old(folder / name))])
    if _FSDP_FILE in names:
        yield file(_FSDP_FILE)
    if _FSDP_FOLDER in names:
        yield _Save(_FSDP_FOLDER, partial(open_folder, folder / _FSDP_FOLDER))
    if (folder / zero.LATEST).is_file():
        yield _Save(zero.latest_tag(folder), lambda: zero.open_zero(zero.latest_save(folder)))
    if zero.is_zero_folder(folder):
        yield _Save("*_states.pt", partial(zero.open_zero, folder))
    if any(map(PIECE.fullmatch, names)):
        yield _Save("shard-*.safetensors", partial(open_pieces, folder))
    loose = [name for name in names if not (_is_of_a_format(name) or name in usual)]
    pickles = [name for name in loose if name.endswith(folders.PICKLE_SUFFIXES)]
    for pattern, series in rank_files.series_of_ranks(pickles).items():
        if _holds_sharded_weights(folder / series[0]):
            loose = [name for name in loose if name not in series]
            yield _Save(pattern, partial(_open_rank_files, folder, series))
    if not usual:
        for group in folders.loose_files(loose):
            yield _Save(group[0], partial(open_files, folder, group))


def _is_of_a_format(name: str) -> bool:
    """Return whether `name` belongs to a format that `_saves_in` recognises by its own rule."""
    is_known = name == _FSDP_FILE or zero.is_zero_file(name) or PIECE.fullmatch(name)
    return bool(is_known) or (name.startswith("pytorch_model_fsdp_") and not _FSDP_RANK.match(name))


def _is_old(path: Path) -> bool:
    """Return whether `path` is a `.bin` file from before torch saved zip archives."""
    try:
        return path.suffix == ".bin" and not File(path).head.startswith(ZIP_MAGIC)
    except WeightsError:
        return False


def _holds_sharded_weights(path: Path) -> bool:
    try:
        return rank_files.holds_sharded_weights(File(path))
    except WeightsError:
        return False


def _open_rank_files(folder: Path, names: list[str]) -> Checkpoint:
    return rank_files.open_rank_files(folder, [File(folder / name) for name in names])


def _others(saves: list[_Save], notes: list[str]) -> Iterator[tuple[str, Checkpoint]]:
    """Open and yield the saves that have weights. Add a note for each save that cannot be opened.

    Such a save is no error: people delete a save's large files, and leave its small files.
    """
    for save in saves:
        try:
            checkpoint = save.open()
        except WeightsError as error:
            notes.append(f"{save.name} was not compared with these weights. {error}")
            continue
        if _has_weights(checkpoint):
            yield save.name, checkpoint


def _has_weights(checkpoint: Checkpoint) -> bool:
    return any(
        source.dtype.is_floating_point and source.shape for source in checkpoint.weights().values()
    )


def _pairs(first: Checkpoint, second: Checkpoint) -> Iterator[tuple[str, Source, Source]]:
    """Yield each tensor that both checkpoints have, ignoring wrappers' prefixes in the keys."""

    def by_name(checkpoint: Checkpoint) -> dict[tuple[str, ...], str]:
        paths = {key: _AROUND_BASE_WEIGHT.sub("", key).split(".") for key in checkpoint.weights()}
        return {
            tuple(part for part in path if part not in _NOT_IN_EVERY_FORMAT): key
            for key, path in paths.items()
        }

    others = by_name(second)
    for name, key in by_name(first).items():
        if name in others:
            yield key, first.tensors[key], second.tensors[others[name]]


def _has_emptied(first: Checkpoint, second: Checkpoint) -> bool:
    """Return whether `first` has an empty tensor where `second` has values.

    Under ZeRO-3, a model that is saved without a gather has empty tensors for its weights.
    """
    pairs = _pairs(first, second)
    return any(one.shape == (0,) and other.shape.numel() for _, one, other in pairs)


def _difference(first: Checkpoint, second: Checkpoint) -> str | None:
    """Describe the first difference in the checkpoints' shapes or samples, or return None."""
    if not (pairs := list(_pairs(first, second))):
        return "they have no tensor in common"
    for key, one, other in pairs:
        if one.shape != other.shape:
            # transformers transposes some weights when it saves them.
            if one.shape.numel() != other.shape.numel():
                return f"{key} has different shapes in them"
            continue
        dtype = common_dtype(one, other)
        if read_sample(one.shape, dtype, one.read) != read_sample(one.shape, dtype, other.read):
            return _DIFFERS.format(key)
    return None


def _is_more_precise(first: Checkpoint, second: Checkpoint) -> bool:
    """Return whether `first` has a tensor in float32 that `second` has in 16 bits."""
    dtypes = {(one.dtype, other.dtype) for _, one, other in _pairs(first, second)}
    return any(one == torch.float32 and other.itemsize == 2 for one, other in dtypes)
