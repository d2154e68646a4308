"""At stage 3, each data-parallel rank saves its own buffers, and DeepSpeed gives them back to it.

As one model, the save has the first rank's, as `zero_to_fp32.py` does.
"""

import torch.distributed as dist

from paraminit.base.source import Source
from paraminit.weights.compared import have_equal_values
from paraminit.weights.safe_unpickle import Stored
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import ShardKey


def buffers_of(folder: Folder, data_rank: int) -> dict[ShardKey, Source]:
    """Empty if that rank has no model file, as below stage 3."""
    found: dict[ShardKey, Source] = {}
    for rank in range(folder.degrees.model):
        if (data_rank, rank) in folder.files[FileKind.MODEL]:
            model, place = folder.model(rank, data_rank), divmod(rank, folder.degrees.tensor)
            for name in model["buffer_names"]:
                if isinstance(value := model["module"].get(name), Stored):
                    found[ShardKey(name, *place)] = value.source()
    return found


def differing_buffers(folder: Folder) -> list[str]:
    """The names of those that some rank saved with other values than the first rank.

    This parses every rank's model file. So only a job's first rank looks, and the others get none.
    """
    if not folder.is_stage_3 or (dist.is_initialized() and dist.get_rank()):
        return []
    first, names = buffers_of(folder, 0), dict[str, None]()
    if not first:
        return []
    for rank in range(1, folder.degrees.data):
        for key, own in buffers_of(folder, rank).items():
            if key.name not in names and not _are_equal(first.get(key), own):
                names[key.name] = None
    return list(names)


def _are_equal(first: Source | None, second: Source) -> bool:
    return first is not None and have_equal_values(first, second, first.dtype)
