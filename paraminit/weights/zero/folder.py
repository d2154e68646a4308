"""Index the files of one DeepSpeed save by the numbers in their names, and parse them on demand."""

import contextlib
import enum
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paraminit.errors import WeightsError
from paraminit.weights.checkpoint import load_error
from paraminit.weights.files import File
from paraminit.weights.folders import inside
from paraminit.weights.safe_unpickle import load_inert

LATEST = "latest"
_MAX_TAG = 255
_ENDINGS = ("_model_states.pt", "_optim_states.pt")
_RANK = r"(?:(?:bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_(\d+)"
# Every model file of one save has the same values for these keys.
_OF_THE_RUN = ("global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_version")


class FileKind(enum.Enum):
    """A kind of file: the pattern of its name, and the words for a missing file in an error.

    In these names `zero_pp_rank` is the data-parallel rank, and `mp_rank` counts the
    tensor-parallel ranks of one pipeline stage after another.
    """

    MODEL = rf"{_RANK}_model_states\.pt", "rank {}'s file *mp_rank_{:02}_model_states.pt"
    OPTIMIZER = rf"{_RANK}_optim_states\.pt", "rank {}'s file *mp_rank_{:02}_optim_states.pt"
    EXPERT = (
        r"layer_(\d+)_expert_(\d+)_mp_rank_(\d+)_model_states\.pt",
        "the file layer_{}_expert_{}_mp_rank_{:02}_model_states.pt",
    )
    EXPERT_OPTIMIZER = (
        r"expp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt",
        "the file expp_rank_{}_mp_rank_{:02}_optim_states.pt",
    )
    LAYER = (
        r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt",
        "the file layer_{:02}-*model_states.pt of tensor-parallel rank {}",
    )


class MissingFileError(WeightsError):
    """The save lacks a file that its other files call for."""


class Degrees(NamedTuple):
    """The number of ranks in each kind of parallelism, except expert parallelism."""

    stages: int
    tensor: int
    data: int

    @property
    def model(self) -> int:
        """The number of model-parallel ranks, which `mp_rank` counts."""
        return self.stages * self.tensor


def is_zero_folder(folder: Path) -> bool:
    return any(any(folder.glob(f"*{ending}")) for ending in _ENDINGS)


def is_zero_file(name: str) -> bool:
    return name.endswith(_ENDINGS) or bool(re.fullmatch(FileKind.LAYER.value[0], name))


def latest_tag(folder: Path) -> str:
    """Return the name of the save that DeepSpeed wrote last, from the file `latest`."""
    with open(folder / LATEST, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_TAG).strip()


def latest_save(folder: Path) -> Path:
    """Return the folder of the save that the file `latest` names. Raise if it is missing."""
    tag = latest_tag(folder)
    save = folder / inside(folder / LATEST, tag)
    if not tag or not save.is_dir():
        raise load_error(folder, f"its file {LATEST} names {tag!r}, which is missing. Name a save.")
    return save


@contextlib.contextmanager
def expecting_zero(folder: Path) -> Iterator[None]:
    """Turn the errors that unexpected file contents cause into a `WeightsError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        cause = f"its files do not hold what DeepSpeed saves under ZeRO ({error!r})."
        raise load_error(folder, cause) from error


class Folder:
    """One tag's folder. A file is parsed when it is first asked for.

    Attributes:
        first: The contents of the first rank's model file.
        files: The files of each kind, by the numbers in their names.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._load = path, functools.cache(load_inert)
        self.files: dict[FileKind, dict[tuple[int, ...], File]] = {kind: {} for kind in FileKind}
        for file_path in sorted(path.glob("*_states.pt")):
            self._add(file_path)
        self.first = self.load(FileKind.MODEL, 0, 0)
        self.is_stage_3 = self.file(FileKind.MODEL, 0, 0).path.name.startswith("zero_pp_rank")
        # Stage 0 saves its optimizer in the model file, so any optimizer files are from an older
        # save. The exception is a pipeline in bfloat16, which partitions its optimizer at stage 0.
        optimizer = self.first.get("optimizer") or {}
        is_whole = optimizer and not (self.is_pipeline and "partition_count" in optimizer)
        self.has_optimizer_files = bool(self.files[FileKind.OPTIMIZER]) and not is_whole
        self.degrees = self._degrees()

    @property
    def is_pipeline(self) -> bool:
        """Whether the save has a file for each layer. A pipeline with MoE layers has none."""
        return self.first["module"] is None

    def file(self, kind: FileKind, *numbers: int) -> File:
        """Return the file with these `numbers` in its name, or raise `MissingFileError`."""
        if numbers not in self.files[kind]:
            error = self.load_error(
                f"{kind.value[1].format(*numbers)} is missing. If each node saved to a disk of its "
                "own, copy all their files into one folder."
            )
            raise MissingFileError(*error.args)
        return self.files[kind][numbers]

    def load(self, kind: FileKind, *numbers: int) -> Any:
        """Return a file's contents, as `load_inert` gives them. The result is cached."""
        return self._load(self.file(kind, *numbers))

    def model(self, model_rank: int, data_rank: int = 0) -> dict[str, Any]:
        """Return the contents of a rank's model file. Raise if the file is from another save."""
        state = self.load(FileKind.MODEL, data_rank, model_rank)
        for key in _OF_THE_RUN:
            if state.get(key) != self.first.get(key):
                cause = f"its {key} is {state.get(key)}, and not {self.first.get(key)}"
                raise self.foreign(
                    self.file(FileKind.MODEL, data_rank, model_rank).path.name, cause
                )
        return state

    def check_no_others(self, kind: FileKind, expected: set[tuple[int, ...]]) -> None:
        """Raise if the folder has a file of this `kind` whose numbers are not `expected`."""
        for numbers, file in self.files[kind].items():
            if numbers not in expected:
                raise self.load_error(
                    f"none of its ranks wrote {file.path.name}. Remove the files of the older save."
                )

    def load_error(self, cause: str) -> WeightsError:
        return load_error(self.path, cause)

    def foreign(self, name: str, cause: str) -> WeightsError:
        """Return the error that says that the file `name` is from another save."""
        return self.load_error(f"{name} is from another save than the other files: {cause}.")

    @functools.cached_property
    def place(self) -> bytes:
        """A digest that is equal in two processes only if both read the same bytes."""
        files = [file.place for of_kind in self.files.values() for file in of_kind.values()]
        return hashlib.sha256(repr(files).encode()).digest()

    def _add(self, path: Path) -> None:
        for kind in FileKind:
            if match := re.fullmatch(kind.value[0], path.name):
                numbers = tuple(int(number or 0) for number in match.groups())
                if self.files[kind].setdefault(numbers, file := File(path)) is not file:
                    raise self.load_error(
                        f"{path.name} is not its rank's only file. Keep one save."
                    )
                return
        raise self.load_error(
            f"the name of {path.name} is of no layout that paraminit knows. If the file belongs to "
            "this save, load the save with DeepSpeed, and save the whole model."
        )

    def _degrees(self) -> Degrees:
        ranks = self.first.get("mp_world_size") or 1
        if stated := self.first.get("checkpoint_parallel_dimensions"):
            stages, tensor = stated["pp_degree"], stated["tp_degree"]
        else:  # an older DeepSpeed
            tensor = 1 + max((rank for _, rank in self.files[FileKind.LAYER]), default=ranks - 1)
            stages = ranks // tensor
        if stages * tensor != ranks:
            raise self.load_error(
                f"{stages} stages of {tensor} tensor-parallel ranks saved it, but its mpu= gave "
                f"them {ranks} file names, so some have written over the others' files."
            )
        return Degrees(stages, tensor, self.first.get("dp_world_size") or 1)
