"""Undo ZeRO's partitioning, with the same values as `zero_to_fp32.py` gives.

The float32 master weights are in the optimizer files, one file for each rank that saved. Stages 1
and 2 flatten and concatenate each group of parameters, and partition the result. Stage 3 partitions
each parameter alone. A group of experts is partitioned only among the ranks that hold the same
experts. The first rank's file is parsed at once, and another rank's file only when a region needs
it.
"""

import functools
import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paraminit.base.boxes import Region, boxes_of_range
from paraminit.base.source import read_overlaps
from paraminit.base.views import View
from paraminit.errors import WeightsError
from paraminit.weights.checkpoint import load_error
from paraminit.weights.identity import CheckpointTensor
from paraminit.weights.safe_unpickle import SavedTensor
from paraminit.weights.zero.experts import Experts
from paraminit.weights.zero.folder import FileKind, Folder, expecting_zero
from paraminit.weights.zero.layers import param_shapes
from paraminit.weights.zero.shards import ShardKey, first_values

# Given the index of a partition, this returns the flat tensor that the partition's rank saved.
_Part = Callable[[int], SavedTensor]


class Flat(NamedTuple):
    """An optimizer's flat tensor with the index `number`, and the files that have its partitions.

    Each item of `files` is the (data-parallel rank, model-parallel rank) in an optimizer file's
    name.
    """

    number: int
    files: tuple[tuple[int, int], ...]


class SavedMaster(NamedTuple):
    """A master weight, with the flat tensor that contains it."""

    key: ShardKey
    flat: Flat
    source: "Partitioned"


class SavedPartitions:
    """Locates master weights and optimizer state in the partitions of one save."""

    def __init__(self, folder: Folder, experts: Experts) -> None:
        self._folder, self._experts = folder, experts
        self.optimizer = functools.cache(self._checked_optimizer)

    def masters(self) -> Iterator[SavedMaster]:
        """Yield each trained parameter, as each model-parallel or expert-parallel rank held it."""
        read = self._stage_3 if self._folder.is_stage_3 else self._stages_1_and_2
        for model_rank in range(self._folder.degrees.model):
            for master in read(model_rank):
                master.source.place = self._folder.place, master.key
                yield master

    def frozen_at_stage_3(self, model_rank: int) -> Iterator[tuple[str, "Partitioned"]]:
        """Yield each frozen parameter by name. Its partitions are in the ranks' model files."""
        folder, ranks = self._folder, self._ranks
        for name, shape in (folder.model(model_rank).get("frozen_param_shapes") or {}).items():
            folder.file(FileKind.MODEL, ranks - 1, model_rank)
            part = functools.partial(self._frozen, name, model_rank)
            source = Partitioned(folder.path, torch.Size(shape), part, part(0).view.numel)
            source.place = folder.place, name, model_rank
            yield name, source

    def inner(self, file: tuple[int, int]) -> Any:
        """Return the torch optimizer's state dict, or a list under `elastic_checkpoint`."""
        key = "optimizer_state_dict" if self._folder.is_stage_3 else "base_optimizer_state"
        return self.optimizer(file).get(key)

    def state(self, flat: Flat, partition: int) -> dict[str, Any]:
        """Return the optimizer's state, such as its moments, for one partition of `flat`."""
        inner = self.inner(flat.files[partition])
        return (
            inner[flat.number] if isinstance(inner, list) else inner["state"].get(flat.number, {})
        )

    @functools.cached_property
    def _ranks(self) -> int:
        """The number of data-parallel ranks. This checks that exactly their files are there."""
        folder = self._folder
        ranks = self.optimizer((0, 0))["partition_count"]
        ranks = max(ranks) if isinstance(ranks, list) else ranks
        ranks = folder.degrees.data if self._experts else ranks
        expected = [*itertools.product(range(ranks), range(folder.degrees.model))]
        for numbers in expected:
            folder.file(FileKind.OPTIMIZER, *numbers)
        folder.check_no_others(FileKind.OPTIMIZER, {*expected})
        return ranks

    def _stages_1_and_2(self, model_rank: int) -> Iterator[SavedMaster]:
        optimizer, path = self.optimizer((0, model_rank)), self._folder.path
        paddings, counts = optimizer.get("param_alignment_paddings"), optimizer["partition_count"]
        for group, shapes in enumerate(param_shapes(self._folder, model_rank)):
            count = counts[group] if isinstance(counts, list) else counts
            for key_of, flat in self._flats(next(iter(shapes), ""), group, model_rank, count):
                part = functools.partial(self._partition, "single_partition_of_fp32_groups", flat)
                size, start, ranks = part(0).view.numel, 0, len(flat.files)
                for number, (name, shape) in enumerate(shapes.items()):
                    source = Partitioned(path, torch.Size(shape), part, size, start)
                    yield SavedMaster(key_of(name), flat, source)
                    start += source.shape.numel() + (paddings[group][number] if paddings else 0)
                if not start <= size * ranks < start + 2 * ranks:
                    raise self._does_not_add_up()

    def _stage_3(self, model_rank: int) -> Iterator[SavedMaster]:
        optimizer, start = self.optimizer((0, model_rank)), 0
        starts = [
            0,
            *itertools.accumulate(flat.view.numel for flat in optimizer["fp32_flat_groups"]),
        ]
        stated, flats = optimizer.get("ds_zero_partition_groups"), {}
        for shapes in self._folder.model(model_rank)["param_shapes"]:
            for name, shape in shapes.items():
                group = min(bisect_right(starts, start), len(starts) - 1) - 1
                count = stated[group]["partition_count"] if stated else self._ranks
                size, skipped = -(-torch.Size(shape).numel() // count), start - starts[group]
                if start + size > starts[group + 1]:
                    raise self._does_not_add_up()
                if group not in flats:
                    flats[group] = self._flats(name, group, model_rank, count)
                for key_of, flat in flats[group]:
                    part = functools.partial(self._partition, "fp32_flat_groups", flat)
                    cut = {"size": size, "skipped": skipped}
                    source = Partitioned(self._folder.path, torch.Size(shape), part, **cut)
                    yield SavedMaster(key_of(name), flat, source)
                start += size
        if start != starts[-1]:
            raise self._does_not_add_up()

    def _flats(
        self, first_name: str, number: int, model_rank: int, count: int
    ) -> list[tuple[Callable[[str], ShardKey], Flat]]:
        """Return a group's flat tensors, each with a function from a name in it to its `ShardKey`.

        Each has `count` partitions. An ordinary group has one flat tensor. A group of experts,
        which `first_name` shows, has one for each expert-parallel rank.
        """
        stage, rank = divmod(model_rank, self._folder.degrees.tensor)
        files = tuple((data_rank, model_rank) for data_rank in range(self._ranks))
        if not self._experts.has(first_name):
            return [(lambda name: ShardKey(name, stage, rank), Flat(number, files))]
        # The experts are spread over all ranks of a stage, and are listed with its first rank.
        if rank:
            return []
        holders = self._experts.holders(stage, count)
        return [
            (functools.partial(self._experts.key, stage, at, len(holders)), Flat(number, files))
            for at, files in enumerate(holders)
        ]

    def _partition(self, key: str, flat: Flat, partition: int) -> SavedTensor:
        return self.optimizer(flat.files[partition])[key][flat.number]

    def _frozen(self, name: str, model_rank: int, data_rank: int) -> SavedTensor:
        return self._folder.model(model_rank, data_rank)["frozen_param_fragments"][name]

    def _checked_optimizer(self, file: tuple[int, int]) -> dict[str, Any]:
        """Return the optimizer state in `file`. For a split model, check its training step too."""
        optimizer = self._folder.load(FileKind.OPTIMIZER, *file)["optimizer_state_dict"]
        is_split = self._folder.degrees.model > 1 or self._experts
        step = _step_of(optimizer) if is_split and file != (0, 0) else None
        if step is not None and self._step not in (step, None):
            name = self._folder.file(FileKind.OPTIMIZER, *file).path.name
            raise self._folder.foreign(name, f"it is of step {step}, and not {self._step}")
        return optimizer

    @functools.cached_property
    def _step(self) -> int | None:
        return _step_of(self.optimizer((0, 0)))

    def _does_not_add_up(self) -> WeightsError:
        return self._folder.load_error(
            "its partitions do not add up to its parameters. Its files are from different saves, "
            "or its optimizer was offloaded to NVMe."
        )


def _step_of(optimizer: dict[str, Any]) -> int | None:
    """Return how often the first flat tensor was stepped, if the optimizer counts that."""
    inner = optimizer.get("base_optimizer_state") or optimizer.get("optimizer_state_dict")
    states = inner.get("state", {}).values() if isinstance(inner, dict) else inner or ()
    step = next(iter(states), dict[str, Any]()).get("step")
    return int(first_values(step.source())) if isinstance(step, SavedTensor) else step


class Partitioned(CheckpointTensor):
    """A tensor that begins at element `start` of the concatenation of the ranks' partitions.

    A partition is the `size` elements of `part(rank)` that follow the first `skipped`.
    """

    place: object = None  # set by the caller, which knows the save that the partitions are from

    def __init__(
        self,
        folder: Path,
        shape: torch.Size,
        part: _Part,
        size: int,
        start: int = 0,
        skipped: int = 0,
    ) -> None:
        self.shape, self.dtype, self.label = shape, part(0).dtype, folder.name
        self._folder, self._part = folder, part
        self._size, self._start, self._skipped = size, start, skipped

    @property
    def first_length(self) -> int:
        """The number of elements in the first rank's flat tensor."""
        return self._part(0).view.numel

    def like(self, part: _Part, key: str) -> "Partitioned":
        """Return the tensor at this position in other flat tensors, such as the moment `key`."""
        other = Partitioned(self._folder, self.shape, part, self._size, self._start, self._skipped)
        other.place = self.place, key
        return other

    def read(self, region: Region, out: torch.Tensor) -> None:
        if not out.numel():
            return
        whole, size = View.contiguous(self.shape), self._size
        wanted = whole.box(region)
        first, last = ((self._start + at) // size for at in (wanted.offset, wanted.end - 1))
        for rank in range(first, last + 1):
            begin = rank * size - self._start  # where the partition lies in this tensor
            end = min(begin + size, whole.numel)
            with expecting_zero(self._folder):
                flat = self._part(rank)
                is_complete = (
                    flat.view.is_contiguous and flat.view.numel >= self._skipped + end - begin
                )
            if not is_complete or flat.dtype != self.dtype:
                raise load_error(
                    flat.file.path, "its partition does not fit those of the first rank."
                )
            shift = flat.view.offset + self._skipped - begin
            for box in boxes_of_range(self.shape, max(begin, 0), end):
                view = whole.box(box)
                part = flat._replace(view=view._replace(offset=view.offset + shift))
                read_overlaps([(box, part.source())], region, out)
