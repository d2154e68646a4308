"""Find out whether a folder has the file of every rank that took part in a save.

Without the file of a pipeline's last stage, the other stages' tensors are still whole, and the
ranks' numbers have no gap. Only the size of the job shows that a file is missing. The files' names
may state it, and sharded tensors may record it. If a file is known to be missing, that is an error.
If nothing gives the size, `Checkpoint.may_lack_files` is set, and only a model can show that the
checkpoint is whole: it must then have every tensor of the model, even a head.

If a tensor is whole without the file of a rank in its mesh, that rank was a replica, so its file
may be absent. The rank may have had further tensors, though. So `may_lack_files` is set then too,
unless the names state a world size, as in `world_size_2`, and that many ranks' files are there.
"""

import re
from collections.abc import Collection, Sequence, Set
from pathlib import Path

from paraminit._compat.pickled_ranks import Ranks
from paraminit.weights.checkpoint import load_error

RANK = re.compile(r"rank[_-]?(\d+)", re.IGNORECASE)
# This matches a rank, or a position on one axis of a mesh. It leaves out `ep`, `cp` and `stage`,
# because people also number their saves with those.
COORDINATE = re.compile(r"(rank|(?<![a-z])(?:fsdp|[dmpt]p))[_-]?(\d+)", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size_(\d+)")
STATE_THE_SIZE = (
    "If these files hold the whole model, put their number in each name, as in "
    "model_world_size_2_rank_0.pt for the first of two files."
)
NAME_BY_RANK = "rename them to differ only in the global rank, as in model_rank0.pt."


def coordinates(name: str) -> tuple[int, ...]:
    """Return the numbers in a file's name that say which rank wrote it."""
    return tuple(int(number) for _, number in COORDINATE.findall(name))


def has_all_ranks(path: Path, names: Sequence[str], recorded: Collection[Ranks] = ()) -> bool:
    """Return whether the files `names` are proved to come from all ranks of the save.

    `recorded` is what their sharded tensors say about the ranks. If `path` is a folder and a file
    is known to be missing, raise.
    """
    stated = int(match[1]) if (match := _WORLD_SIZE.search(names[0])) else 0
    size = max([stated, *(ranks.size for ranks in recorded)])
    writers = _count_writers(names)
    if (stated or any(ranks.is_whole_job for ranks in recorded)) and writers >= size:
        return True
    if not path.is_dir():
        return False
    replicas = {rank for ranks in recorded for rank in ranks.holders}
    _check_none_is_missing(path, names, size, replicas)
    return writers == stated


def _count_writers(names: Sequence[str]) -> int:
    """Count the ranks that wrote these files. One rank may have written several."""
    return len(set(map(coordinates, names))) if all(map(RANK.search, names)) else len(names)


def _check_none_is_missing(
    folder: Path, names: Sequence[str], size: int, replicas: Set[int]
) -> None:
    """Raise if a rank has no file and is not among the `replicas`. `size` is 0 if unknown."""
    advice = f"If all files are there, {NAME_BY_RANK}"
    # Beside another coordinate, as in pp1_rank0, a rank may count within its own group.
    are_global = all(len(coordinates(name)) <= 1 for name in names)
    ranks = {int(match[1]) for name in names if (match := RANK.search(name))}
    # A lone number may mean something else, as in lora_rank16.
    if are_global and (len(ranks) > 1 or (ranks and size)):
        if absent := set(range(max(size, max(ranks) + 1))) - ranks - replicas:
            cause = f"it has {names[0]}, but the file of rank {min(absent)} is missing."
            raise load_error(folder, f"{cause} {advice}")
    elif (count := _count_writers(names)) < size and len(replicas) < size:
        cause = f"{size} ranks saved it, but only {count} of them have a file like {names[0]}."
        raise load_error(folder, f"{cause} {advice}")
