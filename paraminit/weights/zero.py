"""What DeepSpeed's `save_checkpoint` wrote under ZeRO, with the values of `zero_to_fp32.py`.

The float32 master weights lie in the optimizer's files, one for each rank that saved. Stages 1 and
2 join each group of parameters and cut the result; stage 3 cuts each parameter alone. Only the
first rank's files are parsed at once, and another's when a region needs them.
"""

import contextlib
import functools
import hashlib
import itertools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from paraminit.errors import WeightsError
from paraminit.tape import Region
from paraminit.tape.geometry import View
from paraminit.weights import nesting
from paraminit.weights.boxes import boxes_of_range, overlap, relative
from paraminit.weights.checkpoint import Checkpoint, refuse
from paraminit.weights.files import File
from paraminit.weights.folders import inside
from paraminit.weights.inert import Stored, load_inert
from paraminit.weights.torch_files import from_inert

LATEST = "latest"
_MAX_TAG = 255
_MODEL, _OPTIMIZER = "_model_states.pt", "_optim_states.pt"
_NAME = re.compile(r"(?:(?:bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_00_(model|optim)_states\.pt")
_Part = Callable[[int], Stored]


def is_zero_folder(folder: Path) -> bool:
    return any(folder.glob(f"*{_MODEL}")) or any(folder.glob(f"*{_OPTIMIZER}"))


def is_zero_file(name: str) -> bool:
    return name.endswith((_MODEL, _OPTIMIZER))


def latest_tag(folder: Path) -> str:
    """The name of the save that DeepSpeed wrote last, from its file `latest`."""
    with open(folder / LATEST, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_TAG).strip()


def latest_save(folder: Path) -> Path:
    tag = latest_tag(folder)
    save = folder / inside(folder / LATEST, tag)
    if not tag or not save.is_dir():
        raise refuse(folder, f"its file {LATEST} names {tag!r}, which is missing. Name a save.")
    return save


def open_zero(folder: Path) -> Checkpoint:
    with expecting_zero(folder):
        return ZeroSave(folder).checkpoint()


class ZeroSave:
    """One tag's folder. `model` is the first rank's model file. Use it in `expecting_zero`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._load = folder, functools.cache(load_inert)
        self._files: dict[str, dict[int, File]] = {"model": {}, "optim": {}}
        for path in sorted(folder.glob("*_states.pt")):
            if not (match := _NAME.fullmatch(path.name)):
                raise self._is_parallel(path.name)
            if self._files[match[2]].setdefault(int(match[1] or 0), file := File(path)) is not file:
                raise refuse(folder, f"{path.name} is not its rank's only file. Keep one save.")
        self.model = self._load(self._file("model", 0))
        if self.model.get("ds_autoep_layers") or self.model.get("autoep_layers"):
            raise self._is_parallel("AutoEP layers")
        self.is_stage_3 = self._file("model", 0).path.name.startswith("zero_pp_rank")
        # Stage 0 keeps its optimizer in the model's file, so any others are from an older save.
        self.has_optimizer_files = bool(self._files["optim"]) and not self.model.get("optimizer")

    def checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint(str(self._folder), {})
        checkpoint.versions = nesting.versions(self.model["module"])
        if own := from_inert(checkpoint.label, self.model["module"]):
            checkpoint.extra_state = own.extra_state
        tensors, buffers = checkpoint.tensors, set(self.model["buffer_names"])
        for name, value in self.model["module"].items():
            is_whole = name in buffers or nesting.is_extra_state(name) or not self.is_stage_3
            if isinstance(value, Stored) and is_whole:
                tensors[name] = value.source()
        if not (self.has_optimizer_files or self.is_stage_3):
            if self.model.get("param_shapes"):
                checkpoint.notes.append(
                    f"{self._folder.name} has no optimizer files, so its weights are the model's "
                    "own and not the float32 master copy."
                )
            return checkpoint
        if self.is_stage_3:
            tensors.update(self._frozen_at_stage_3(self._ranks()))
        tensors.update({name: source for name, _, source in self.masters()})
        for name, other in self.model.get("shared_params", {}).items():
            if other in tensors:
                tensors[name] = tensors[other]
        return checkpoint

    def masters(self) -> Iterator[tuple[str, int, "Partitioned"]]:
        """Each trained parameter's name, the number of the flat tensor that has it, and itself."""
        read = self._stage_3 if self.is_stage_3 else self._stages_1_and_2
        for name, flat, source in read(self._ranks()):
            source.place = self._place, name
            yield name, flat, source

    def optimizer(self, rank: int) -> dict[str, Any]:
        return self._load(self._file("optim", rank))["optimizer_state_dict"]

    @functools.cached_property
    def _place(self) -> bytes:
        files = [file.place for kind in self._files.values() for file in kind.values()]
        return hashlib.sha256(repr(files).encode()).digest()

    def _ranks(self) -> int:
        ranks = self.optimizer(0)["partition_count"]
        ranks = max(ranks) if isinstance(ranks, list) else ranks
        for rank in range(ranks):
            self._file("optim", rank)
        if len(self._files["optim"]) > ranks:
            cause = f"{ranks} ranks saved it, but it has the files of {len(self._files['optim'])}"
            raise refuse(self._folder, f"{cause}. Remove those of the older save.")
        return ranks

    def _stages_1_and_2(self, ranks: int) -> Iterator[tuple[str, int, "Partitioned"]]:
        paddings = self.optimizer(0).get("param_alignment_paddings")
        for group, shapes in enumerate(self.model["param_shapes"]):
            part = functools.partial(self._flat, "single_partition_of_fp32_groups", group)
            size, start = part(0).view.numel, 0
            for number, (name, shape) in enumerate(shapes.items()):
                yield name, group, Partitioned(self._folder, torch.Size(shape), part, size, start)
                start += torch.Size(shape).numel() + (paddings[group][number] if paddings else 0)
            if not start <= size * ranks < start + 2 * ranks:
                raise self._does_not_add_up()

    def _frozen_at_stage_3(self, ranks: int) -> Iterator[tuple[str, "Partitioned"]]:
        for name, shape in (self.model.get("frozen_param_shapes") or {}).items():
            self._file("model", ranks - 1)
            part = functools.partial(self._frozen, name)
            source = Partitioned(self._folder, torch.Size(shape), part, part(0).view.numel)
            source.place = self._place, name
            yield name, source

    def _stage_3(self, ranks: int) -> Iterator[tuple[str, int, "Partitioned"]]:
        sizes = (flat.view.numel for flat in self.optimizer(0)["fp32_flat_groups"])
        starts, start = [0, *itertools.accumulate(sizes)], 0
        for name, shape in (item for group in self.model["param_shapes"] for item in group.items()):
            size = -(-torch.Size(shape).numel() // ranks)
            group = min(bisect_right(starts, start), len(starts) - 1) - 1
            if start + size > starts[group + 1]:
                raise self._does_not_add_up()
            part = functools.partial(self._flat, "fp32_flat_groups", group)
            place = {"size": size, "skipped": start - starts[group]}
            yield name, group, Partitioned(self._folder, torch.Size(shape), part, **place)
            start += size
        if start != starts[-1]:
            raise self._does_not_add_up()

    def _flat(self, key: str, group: int, rank: int) -> Stored:
        return self.optimizer(rank)[key][group]

    def _frozen(self, name: str, rank: int) -> Stored:
        return self._load(self._file("model", rank))["frozen_param_fragments"][name]

    def _file(self, kind: str, rank: int) -> File:
        if rank not in self._files[kind]:
            raise refuse(
                self._folder,
                f"rank {rank}'s file *_{kind}_states.pt is missing. If each node saved to a disk "
                "of its own, copy all their files into one folder.",
            )
        return self._files[kind][rank]

    def _is_parallel(self, sign: str) -> WeightsError:
        return refuse(
            self._folder,
            f"it was saved with tensor, pipeline or expert parallelism ({sign}), and does not say "
            "how its parts join. Load it with DeepSpeed, and save the whole model.",
        )

    def _does_not_add_up(self) -> WeightsError:
        return refuse(
            self._folder,
            "its partitions do not add up to its parameters. Its files are from different saves, "
            "or its optimizer was offloaded to NVMe.",
        )


class Partitioned:
    """A tensor that begins at element `start` of the ranks' partitions, joined.

    A partition is the `size` elements of `part(rank)` that follow the first `skipped`.
    """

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
        self.place: object = None  # equal in two processes only if both read the same bytes
        self._size, self._start, self._skipped = size, start, skipped

    @property
    def first_length(self) -> int:
        """Of the first rank's flat tensor."""
        return self._part(0).view.numel

    def like(self, part: _Part, key: str) -> "Partitioned":
        """The tensor that lies in other flat tensors as this one does, such as its moment `key`."""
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
                holds_it = (
                    flat.view.is_contiguous and flat.view.numel >= self._skipped + end - begin
                )
            if not holds_it or flat.dtype != self.dtype:
                raise refuse(flat.file.path, "its partition does not fit those of the first rank.")
            shift = flat.view.offset + self._skipped - begin
            for box in boxes_of_range(self.shape, max(begin, 0), end):
                if (shared := overlap(region, box)) is not None:
                    view = whole.box(box)
                    source = flat._replace(view=view._replace(offset=view.offset + shift)).source()
                    source.read(relative(shared, box), out[relative(shared, region)])


@contextlib.contextmanager
def expecting_zero(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        cause = f"its files do not hold what DeepSpeed saves under ZeRO ({error!r})."
        raise refuse(folder, cause) from error
