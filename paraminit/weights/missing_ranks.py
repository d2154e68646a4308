"""Find out whether a folder has the file of every rank that took part in a save.

Without the file of a pipeline's last stage, the other stages' tensors are still whole, and the
ranks' numbers have no gap. Only the size of the job shows that a file is missing. The files' names
may state it, and sharded tensors may record it. If a file is known to be missing, that is an error.
If nothing gives the size, the checkpoint `may_lack_files`, and only a model can show that it is
whole: then every tensor of the model must be in it, even a head.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from paraminit._compat.pickled_ranks import Ranks
from paraminit.weights.checkpoint import refuse

RANK = re.compile(r"(?<=rank)[_-]?\d+", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size_(\d+)")
STATE_THE_SIZE = (
    "If no file is missing, put the number of ranks in their names, as in "
    "model_world_size_8_rank_0.pt."
)


def has_all_ranks(path: Path, names: Sequence[str], recorded: Collection[Ranks] = ()) -> bool:
    """Whether that is proved, for the files `names` whose sharded tensors have `recorded` this."""
    stated = _WORLD_SIZE.search(names[0])
    sizes = [each.size for each in recorded if each.is_whole_job]
    sizes += [int(stated[1])] if stated else []
    if path.is_dir():
        # Ranks that held only copies of the others' shards need not have saved.
        needed = [each.size for each in recorded if not each.all_hold_it]
        needed += [int(stated[1])] if stated else []
        _check_none_is_missing(path, names, max(needed, default=0))
    return bool(sizes) and len(names) >= max([*sizes, *(each.size for each in recorded)])


def _check_none_is_missing(folder: Path, names: Sequence[str], count: int) -> None:
    ranks = {int(found[0].lstrip("_-")) for name in names if (found := RANK.search(name))}
    # A lone number may mean something else, as in lora_rank16.
    if len(ranks) > 1 or (ranks and count):
        every_rank = range(max(count, max(ranks) + 1))
        if (absent := next((rank for rank in every_rank if rank not in ranks), None)) is not None:
            raise refuse(folder, f"it has {names[0]}, but the file of rank {absent} is missing.")
    if len(names) < count:
        raise refuse(
            folder, f"{count} ranks saved it, but only {len(names)} of their files are there."
        )
