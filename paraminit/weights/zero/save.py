"""Open one DeepSpeed save as a `Checkpoint`.

The tensors in the model, expert and layer files are collected as shards. Where the optimizer files
have a master for a shard, the master replaces it. After checks that all files are from one save,
the shards are joined into whole tensors.
"""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.weights import nesting
from paraminit.weights.checkpoint import Checkpoint
from paraminit.weights.safe_unpickle import SavedTensor
from paraminit.weights.torch_files import from_inert
from paraminit.weights.zero import stage_0
from paraminit.weights.zero.buffers import buffers_of, differing_buffers
from paraminit.weights.zero.experts import Experts
from paraminit.weights.zero.folder import FileKind, Folder, expecting_zero
from paraminit.weights.zero.joining import Joiner
from paraminit.weights.zero.layers import TIED, Layers
from paraminit.weights.zero.partitions import SavedPartitions
from paraminit.weights.zero.shards import ShardKey, Window, is_rounded_copy


def open_zero(folder: Path) -> Checkpoint:
    with expecting_zero(folder):
        return ZeroSave(folder).checkpoint()


class ZeroSave:
    """The save in one tag's folder. Use it inside `expecting_zero`.

    `model` has the contents of the first rank's model file.
    """

    def __init__(self, path: Path) -> None:
        self.folder = folder = Folder(path)
        self.model, self.is_stage_3 = folder.first, folder.is_stage_3
        self.has_optimizer_files = folder.has_optimizer_files
        self.experts = Experts(folder)
        self.partitions = SavedPartitions(folder, self.experts)
        self.joiner = Joiner(folder, self.experts)

    @property
    def is_split(self) -> bool:
        """Whether the ranks held different tensors, apart from ZeRO's partitions."""
        return self.folder.degrees.model > 1 or bool(self.experts) or self.folder.is_pipeline

    @functools.cached_property
    def layers(self) -> Layers | None:
        """The pipeline's layer files, or None if the save has no file for each layer."""
        if self.folder.is_pipeline:
            return Layers(self.folder)
        self.folder.check_no_others(FileKind.LAYER, set())
        return None

    def checkpoint(self) -> Checkpoint:
        """Check the files, and return the whole model's tensors, preferring the masters."""
        folder = self.folder
        checkpoint = Checkpoint(str(folder.path), {})
        for rank in range(0, folder.degrees.model, folder.degrees.tensor):
            module = folder.model(rank)["module"] or {}
            checkpoint.versions = (checkpoint.versions or {}) | nesting.versions(module)
            if of_stage := from_inert(checkpoint.label, module):
                checkpoint.extra_state |= of_stage.extra_state
        masters: dict[ShardKey, Source] = {}
        if self.has_optimizer_files or self.is_stage_3:
            masters = {master.key: master.source for master in self.partitions.masters()}
        elif self.model.get("param_shapes"):
            checkpoint.notes.append(
                f"{folder.path.name} has no optimizer files, so its weights are the model's own "
                "and not the float32 master copy."
            )
        if self.layers:
            self.layers.name_tied(masters)
            checkpoint.tied = self.layers.tied
            checkpoint.may_lack_files = self.layers.may_lack_files()
            checkpoint.notes += self.layers.notes()
        shards = self.shards()
        if names := differing_buffers(folder):
            checkpoint.notes.append(
                f"The ranks saved different values for {len(names)} buffer(s), such as {names[0]}. "
                f"The weights have the first rank's. A resume on {folder.degrees.data} "
                "data-parallel ranks gives each its own."
            )
        self.check_stage_0(shards)
        if self.layers:  # the masters show which stage each layer was on
            stages = {key.name: key.stage for key in masters if not key.name.startswith(TIED)}
            shards = {k._replace(stage=stages.get(k.name, k.stage)): s for k, s in shards.items()}
        if self.is_split:
            self._check_is_one_save(shards, masters)
        shared = self._second_names(shards, has_masters=bool(masters))
        shards = {key: shard for key, shard in shards.items() if key.name not in shared}
        self.joiner.check_copies(shards | masters)
        tensors = checkpoint.tensors = self.joiner.join(shards | masters)
        for pair in shared.items():
            name, other = map(self.joiner.unmodified.name, pair)
            if name and other in tensors:
                tensors[name] = tensors[other]
        return checkpoint

    def buffers(self, data_rank: int) -> Checkpoint:
        """Return the buffers that one data-parallel rank saved."""
        with expecting_zero(self.folder.path):
            tensors = self.joiner.join(buffers_of(self.folder, data_rank))
        return Checkpoint(str(self.folder.path), tensors)

    def check_stage_0(self, shards: Mapping[ShardKey, Source]) -> None:
        """Raise if, at stage 0, an expert's or a layer's file is from another training step."""
        files = self.layers.files if self.layers else self.experts.files
        if self.has_optimizer_files or not files:
            return
        tensors: list[tuple[str | None, Source]] = []
        for key, shard in shards.items():
            names = files.get(key, [None])
            if len(names) == 1:
                tensors.append((names[0], shard))
            else:
                tensors += [(name, _row(shard, row)) for row, name in enumerate(names)]
        stage_0.check_masters(self.folder, tensors)

    def shards(self) -> dict[ShardKey, Source]:
        """Return the tensors outside the optimizer files, each rank's in the model's order."""
        folder = self.folder
        data_ranks = folder.degrees.data if self.is_stage_3 else 1
        for rank in range(folder.degrees.model):
            folder.model(rank)
        expected: set[tuple[int, ...]] = {
            (at, rank) for at in range(data_ranks) for rank in range(folder.degrees.model)
        }
        if self.is_stage_3 and not self.is_split:  # its optimizer's files say how many ranks saved
            expected = {numbers for numbers in folder.files[FileKind.MODEL] if not numbers[1]}
        folder.check_no_others(FileKind.MODEL, expected)
        if self.layers:
            return self.layers.tensors
        return dict(self._in_model_files()) | self.experts.stored()

    def _in_model_files(self) -> Iterator[tuple[ShardKey, Source]]:
        for model_rank in range(self.folder.degrees.model):
            model = self.folder.model(model_rank)
            place, buffers = (
                divmod(model_rank, self.folder.degrees.tensor),
                {*model["buffer_names"]},
            )
            for name, value in model["module"].items():
                is_whole = name in buffers or nesting.is_extra_state(name) or not self.is_stage_3
                if isinstance(value, SavedTensor) and is_whole:
                    yield ShardKey(name, *place), value.source()
            if self.is_stage_3:
                for name, source in self.partitions.frozen_at_stage_3(model_rank):
                    yield ShardKey(name, *place), source

    def _second_names(self, shards: Mapping[ShardKey, Source], has_masters: bool) -> dict[str, str]:
        """Map a tied parameter's later names to its first, which has the master and the map."""
        if has_masters and not self.layers:
            known = {key.name for key in shards} | {
                name for shapes in self.model["param_shapes"] for name in shapes
            }
            pairs = (self.model.get("shared_params") or {}).items()
            frozen = self.model.get("frozen_param_shapes") or {}
            return {name: other for name, other in pairs if other in known or other in frozen}
        first_names = {}
        for name in filter(self.joiner.is_second_name, {key.name: None for key in shards}):
            keys = [key for key in shards if key.name == name]
            for other in (key.name for key in shards if not self.joiner.is_second_name(key.name)):
                if all(
                    is_rounded_copy(shards[k], shards.get(k._replace(name=other))) for k in keys
                ):
                    first_names[name] = other
                    break
        return first_names

    def _check_is_one_save(
        self, shards: Mapping[ShardKey, Source], masters: Mapping[ShardKey, Source]
    ) -> None:
        """Raise if a file's weights differ from their masters, so that it is from another save.

        An expert's or a layer's file does not record its training step, so a few values are
        compared. They come from the file's last trained tensor, because the first is often an
        embedding, which has rows that no step changes.
        """
        named = self.layers.files if self.layers else self.experts.files
        files = {(key.name, key.rank): names for key, names in named.items()}
        pairs: dict[str, tuple[str, Source, Source]] = {}
        for key, shard in shards.items():
            if (master := masters.get(key)) is None or not shard.shape.numel():
                continue
            if key.name.startswith(TIED):  # `Layers` has matched tied tensors by their values
                continue
            rank = key.stage * self.folder.degrees.tensor + key.rank
            names = files.get((key.name, key.rank)) or [
                self.folder.file(FileKind.MODEL, 0, rank).path.name
            ]
            if shard.shape != master.shape:
                raise self.folder.foreign(names[0], f"its {key.name} is {tuple(shard.shape)}")
            for row, name in enumerate(names):
                pair = (shard, master) if len(names) == 1 else (_row(shard, row), _row(master, row))
                pairs[name] = key.name, *pair
        for name, (tensor, shard, master) in pairs.items():
            if not is_rounded_copy(shard, master):
                raise self.folder.load_error(
                    f"{tensor} in {name} is not what the optimizer's files have for it, so these "
                    "files are from different saves. Copy them again."
                )


def _row(source: Source, row: int) -> Source:
    box = (slice(row, row + 1), *whole(source.shape[1:]))
    return Window(source, View.contiguous(source.shape).box(box))
