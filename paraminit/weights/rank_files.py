"""One `torch.save` file of DTensors for each rank, as RL frameworks write under FSDP2.

Each DTensor was pickled with its placements and with its rank's place in the mesh, which say where
its values belong. FSDP1's ShardedTensors have their shards' offsets instead. Nothing is
unpickled for real, so no process group is needed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import torch_dist
from paraminit.tape import Source
from paraminit.weights import nesting
from paraminit.weights.boxes import box_at
from paraminit.weights.checkpoint import Checkpoint, from_leaves, refuse
from paraminit.weights.chunks import Chunked, Piece
from paraminit.weights.compared import Compared, Unreadable
from paraminit.weights.files import File
from paraminit.weights.inert import Inert, Stored, find_inside, load_inert
from paraminit.weights.splits import Split, held_boxes

_RANK = re.compile(r"(?<=rank)[_-]?\d+", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size_(\d+)")
_STATISTIC = re.compile(r"running_(mean|var)$")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def series_of_ranks(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that differ only in what may be a rank's number, by their pattern."""
    series = defaultdict(list)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if number := _RANK.search(name) or _LAST_NUMBER.search(name):
            series[f"{name[: number.start()]}*{name[number.end() :]}"].append(name)
    return series


def _is_dtensor(value: object) -> bool:
    return isinstance(value, Inert) and value.name in torch_dist.PICKLED_DTENSOR


def is_sharded(value: object) -> bool:
    is_of_fsdp1 = isinstance(value, Inert) and value.name == torch_dist.PICKLED_SHARDED_TENSOR
    return is_of_fsdp1 or _is_dtensor(value)


def holds_sharded_weights(file: File) -> bool:
    state = load_inert(file)
    leaves = nesting.leaves(state) if isinstance(state, dict) else {}
    weights = leaves.keys() - nesting.of_optimizers(leaves)
    return any(is_sharded(leaves[place]) for place in weights)


def open_rank_files(path: Path, files: Sequence[File]) -> Checkpoint:
    """`path` names them in errors. The ranks of a pipeline's stages may have different keys."""
    states = [load_inert(file) for file in files]
    saved: dict[nesting.Place, list[Any]] = defaultdict(list)
    for state in states:
        for place, value in nesting.leaves(state).items():
            saved[place].append(value)
    # Files that are only numbered may as well be the same rank's at different steps.
    has_replicas = all(_RANK.search(file.path.name) for file in files)

    def source_of(key: str, values: list[Any]) -> Source | None:
        if all(map(_is_dtensor, values)):
            return _joined(path, key, values, has_replicas)
        if all(map(is_sharded, values)):
            return _joined_by_offsets(path, key, values, has_replicas)
        if all(isinstance(value, Stored) for value in values):
            return _replicated(path, key, [value.source() for value in values])
        if find_inside(values, Stored):
            cause = f"{key} is neither a plain tensor nor a DTensor on every rank."
            return Unreadable(str(refuse(path, cause)))
        return None

    checkpoint = from_leaves(str(path), saved, source_of)
    if has_replicas:
        _check_no_rank_is_missing(path, [file.path.name for file in files])
    checkpoint.extra_state = {key: values[0] for key, values in checkpoint.extra_state.items()}
    checkpoint.versions = nesting.versions(states[0])
    return checkpoint


def _check_no_rank_is_missing(path: Path, names: list[str]) -> None:
    """Without the file of a pipeline's stage, the other stages' tensors would still be whole."""
    if not path.is_dir():
        return
    ranks = {int(found[0].lstrip("_-")) for name in names if (found := _RANK.search(name))}
    stated = _WORLD_SIZE.search(names[0])
    count = int(stated[1]) if stated else max(ranks) + 1
    if (absent := next((rank for rank in range(count) if rank not in ranks), None)) is not None:
        raise refuse(path, f"it has {names[0]}, but the file of rank {absent} is missing.")


def _joined(path: Path, key: str, values: list[Inert], has_replicas: bool) -> Source:
    try:
        parts = [torch_dist.read_pickled_dtensor(value, Inert.attributes) for value in values]
    except (LookupError, TypeError, ValueError) as error:
        raise refuse(path, f"{key} is a DTensor that cannot be joined ({error}).") from error
    if not all(isinstance(part.local, Stored) for part in parts):
        raise refuse(path, f"the shards of {key} are not plain tensors.")
    if len({(part.shape, part.local.dtype, part.splits) for part in parts}) > 1:
        raise refuse(path, f"the shards of {key} are from different saves.")
    by_place = {part.coordinate: part for part in reversed(parts)}
    if len(by_place) < len(parts) and not has_replicas:
        raise refuse(path, f"several of its files hold the same shard of {key}. Keep one save.")
    sizes = [1 + max(numbers) for numbers in zip(*by_place, strict=True)]
    pieces = {}
    for part in by_place.values():
        axes = zip(part.splits, sizes, part.coordinate, strict=True)
        splits = [Split(cut[0], cut[1], ranks, rank) for cut, ranks, rank in axes if cut]
        try:
            boxes = held_boxes(part.shape, part.local.view.shape, splits)
        except ValueError:
            boxes = []  # the last ranks are missing, which `Chunked` reports
        for box, place in boxes if part.local.view.numel else ():
            local = part.local._replace(view=part.local.view.box(place))
            pieces[tuple(side.start for side in box)] = Piece(box, local.source())
    shape, dtype = torch.Size(parts[0].shape), parts[0].local.dtype
    return Chunked(path, key, shape, dtype, list(pieces.values()))


def _joined_by_offsets(path: Path, key: str, values: list[Inert], has_replicas: bool) -> Source:
    try:
        parts = [torch_dist.read_pickled_sharded_tensor(each, Inert.attributes) for each in values]
        pieces = [
            Piece(box_at(corner, local.view.shape), local.source())
            for _, shards in parts
            for corner, local in shards
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise refuse(path, f"{key} is a ShardedTensor that cannot be joined ({error}).") from error
    shapes, dtypes = {shape for shape, _ in parts}, {piece.source.dtype for piece in pieces}
    if len(shapes) > 1 or len(dtypes) > 1:
        raise refuse(path, f"the shards of {key} are from different saves.")
    pieces = [piece for piece in pieces if piece.source.shape.numel()]
    by_corner = {tuple(side.start for side in piece.box): piece for piece in reversed(pieces)}
    if len(by_corner) < len(pieces) and not has_replicas:
        raise refuse(path, f"several of its files hold the same shard of {key}. Keep one save.")
    dtype = dtypes.pop() if dtypes else torch.float32
    return Chunked(path, key, torch.Size(shapes.pop()), dtype, list(by_corner.values()))


def _replicated(path: Path, key: str, copies: list[Source]) -> Source:
    """Running statistics and counters may differ between ranks, and are the first one's."""
    first = copies[0]
    error = refuse(
        path,
        f"its ranks hold different values for {key}, which is not a DTensor, so nothing says how "
        "they join. Join them with the framework that saved them.",
    )
    if any(other.shape != first.shape for other in copies):
        return Unreadable(str(error))
    is_vector_of_weights = first.dtype.is_floating_point and first.shape.numel() > 1
    may_differ = len(first.shape) < 2 and (not is_vector_of_weights or _STATISTIC.search(key))
    if len(copies) == 1 or may_differ:
        return first
    return Compared(copies, first.dtype, str(error))
