"""Read one `torch.save` file of DTensors for each rank, as RL frameworks write under FSDP2.

Each DTensor was pickled with its placements and with its rank's coordinate in the mesh, which say
where its values belong. FSDP1's ShardedTensors have their shards' offsets instead. The files are
read with `load_inert`, which builds no DTensor, so no process group is needed. A box that several
ranks saved is compared as it is read, since the replicas may have drifted apart, or the files may
be from different saves.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import pickled_ranks, torch_dist
from paraminit.base.boxes import box_at
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.weights import nesting
from paraminit.weights.checkpoint import Checkpoint, from_leaves, load_error
from paraminit.weights.chunks import Chunked, OpenChunk
from paraminit.weights.compared import Compared, Unreadable
from paraminit.weights.files import File
from paraminit.weights.missing_ranks import (
    COORDINATE,
    NAME_BY_RANK,
    RANK,
    coordinates,
    has_all_ranks,
)
from paraminit.weights.safe_unpickle import Inert, SavedTensor, find_inside, load_inert
from paraminit.weights.splits import Split, held_boxes

_STATISTIC = re.compile(r"(running_mean|running_var|num_batches_tracked)$")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def series_of_ranks(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the names that differ only in what may be a rank's number, by their pattern."""
    names = sorted(names, key=lambda name: (len(name), name))
    patterns = {name: COORDINATE.sub(r"\1*", name) for name in names}
    counts = Counter(patterns.values())
    series = defaultdict(list)
    for name, pattern in patterns.items():
        if RANK.search(name) or counts[pattern] > 1:
            series[pattern].append(name)
        elif _LAST_NUMBER.search(name):
            series[_LAST_NUMBER.sub("*", name)].append(name)
    return series


def _is_dtensor(value: object) -> bool:
    return isinstance(value, Inert) and value.name in torch_dist.PICKLED_DTENSOR


def is_sharded(value: object) -> bool:
    """Return whether a value from `load_inert` stands for a DTensor or a ShardedTensor."""
    is_of_fsdp1 = isinstance(value, Inert) and value.name == torch_dist.PICKLED_SHARDED_TENSOR
    return is_of_fsdp1 or _is_dtensor(value)


def holds_sharded_weights(file: File) -> bool:
    """Return whether the file has a sharded tensor outside any optimizer's state."""
    state = load_inert(file)
    leaves = nesting.leaves(state) if isinstance(state, dict) else {}
    weights = leaves.keys() - nesting.of_optimizers(leaves)
    return any(is_sharded(leaves[place]) for place in weights)


def open_rank_files(path: Path, files: Sequence[File]) -> Checkpoint:
    """Join the ranks' `files` into one checkpoint, which errors call `path`.

    The ranks of different pipeline stages may have different keys.
    """
    states = [load_inert(file) for file in files]
    saved: dict[nesting.KeyPath, list[Any]] = defaultdict(list)
    for state in states:
        for place, value in nesting.leaves(state).items():
            saved[place].append(value)
    # Equal boxes count as replicas only if the names give each file its own rank. Files that are
    # merely numbered could be one rank's files from different steps.
    has_replicas = len({coordinates(file.path.name) for file in files}) == len(files)

    def source_of(key: str, values: list[Any]) -> Source | None:
        if all(map(_is_dtensor, values)):
            return _joined(path, key, values, has_replicas)
        if all(map(is_sharded, values)):
            return _joined_by_offsets(path, key, values, has_replicas)
        if all(isinstance(value, SavedTensor) for value in values):
            return _replicated(path, key, [value.source() for value in values])
        if find_inside(values, SavedTensor):
            cause = f"{key} is neither a plain tensor nor a DTensor on every rank."
            return Unreadable(str(load_error(path, cause)))
        return None

    checkpoint = from_leaves(str(path), saved, source_of)
    recorded = {_ranks_of(path, value) for values in saved.values() for value in values}
    names = [file.path.name for file in files]
    checkpoint.may_lack_files = not has_all_ranks(path, names, list(filter(None, recorded)))
    checkpoint.extra_state = {key: values[0] for key, values in checkpoint.extra_state.items()}
    checkpoint.versions = nesting.versions(states[0])
    return checkpoint


def _ranks_of(path: Path, value: Any) -> pickled_ranks.Ranks | None:
    """Return what a sharded tensor records about its job's ranks, or None for another value."""
    if not is_sharded(value):
        return None
    read = pickled_ranks.of_dtensor if _is_dtensor(value) else pickled_ranks.of_sharded_tensor
    try:
        return read(value, Inert.attributes)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise load_error(
            path, f"its tensors do not say which ranks held them ({error})."
        ) from error


def _joined(path: Path, key: str, values: list[Inert], has_replicas: bool) -> Source:
    """Return the whole tensor, given each rank's pickled DTensor."""
    try:
        parts = [torch_dist.read_pickled_dtensor(value, Inert.attributes) for value in values]
    except (LookupError, TypeError, ValueError) as error:
        raise load_error(path, f"{key} is a DTensor that cannot be joined ({error}).") from error
    if not all(isinstance(part.local, SavedTensor) for part in parts):
        raise load_error(path, f"the shards of {key} are not plain tensors.")
    if len({(part.shape, part.local.dtype, part.splits) for part in parts}) > 1:
        raise load_error(path, f"the shards of {key} are from different saves.")
    places = {part.coordinate for part in parts}
    if len(places) < len(parts) and not has_replicas:
        raise _same_shard(path, key)
    sizes = [1 + max(numbers) for numbers in zip(*places, strict=True)]
    pieces = []
    for part in parts:
        axes = zip(part.splits, sizes, part.coordinate, strict=True)
        splits = [Split(cut[0], cut[1], ranks, rank) for cut, ranks, rank in axes if cut]
        try:
            boxes = held_boxes(part.shape, part.local.view.shape, splits)
        except ValueError:
            boxes = []  # the last ranks are missing, which `Chunked` reports
        if not part.local.view.numel:
            continue
        for box, place in boxes:
            local = part.local._replace(view=part.local.view.box(place))
            pieces.append(OpenChunk(box, local.source()))
    shape, dtype = torch.Size(parts[0].shape), parts[0].local.dtype
    return Chunked(path, key, shape, dtype, _each_once(path, key, pieces))


def _joined_by_offsets(path: Path, key: str, values: list[Inert], has_replicas: bool) -> Source:
    """Return the whole tensor, given each rank's pickled ShardedTensor."""
    try:
        parts = [
            torch_dist.read_pickled_sharded_tensor(value, Inert.attributes) for value in values
        ]
        pieces = [
            OpenChunk(box_at(corner, local.view.shape), local.source())
            for _, shards in parts
            for corner, local in shards
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise load_error(
            path, f"{key} is a ShardedTensor that cannot be joined ({error})."
        ) from error
    shapes, dtypes = {shape for shape, _ in parts}, {piece.source.dtype for piece in pieces}
    if len(shapes) > 1 or len(dtypes) > 1:
        raise load_error(path, f"the shards of {key} are from different saves.")
    pieces = [piece for piece in pieces if piece.source.shape.numel()]
    distinct = _each_once(path, key, pieces)
    if len(distinct) < len(pieces) and not has_replicas:
        raise _same_shard(path, key)
    dtype = dtypes.pop() if dtypes else torch.float32
    return Chunked(path, key, torch.Size(shapes.pop()), dtype, distinct)


def _same_shard(path: Path, key: str) -> WeightsError:
    return load_error(
        path,
        f"several of its files hold the same shard of {key}. If they are of different saves, keep "
        f"one save. If they are of one, {NAME_BY_RANK}",
    )


def _each_once(path: Path, key: str, pieces: list[OpenChunk]) -> list[OpenChunk]:
    """Return one chunk for each box. Reading it compares the copies that several ranks saved."""
    error = load_error(
        path,
        f"its ranks hold different values for the same part of {key}. The replicas have drifted "
        "apart, or the files are of different saves. Keep the files of one replica and one save.",
    )
    by_box = defaultdict(list)
    for piece in pieces:
        by_box[tuple((side.start, side.stop) for side in piece.box)].append(piece)
    distinct = []
    for first, *others in by_box.values():
        copies = [piece.source for piece in (first, *others)]
        compared = OpenChunk(first.box, Compared(copies, first.source.dtype, str(error)))
        distinct.append(compared if others else first)
    return distinct


def _replicated(path: Path, key: str, copies: list[Source]) -> Source:
    """Return one source for a plain tensor that several ranks saved. Their copies must be equal.

    A batch norm's statistics differ between ranks, so the first rank's are used, as under DDP.
    """
    first = copies[0]
    error = load_error(
        path,
        f"its ranks hold different values for {key}, which is not a DTensor, so nothing says how "
        "they join. Join them with the framework that saved them, or leave it out.",
    )
    if any((other.shape, other.dtype) != (first.shape, first.dtype) for other in copies):
        return Unreadable(str(error))
    if len(copies) == 1 or _STATISTIC.search(key):
        return first
    return Compared(copies, first.dtype, str(error))
