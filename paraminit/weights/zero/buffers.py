"""Read the buffers that each data-parallel rank saved at ZeRO stage 3.

DeepSpeed gives each rank its own buffers back on a resume. When the save is read as one model, the
first rank's buffers are used, as in `zero_to_fp32.py`.
"""

import torch.distributed as dist

from paraminit.base.source import Source
from paraminit.weights.compared import have_equal_values
from paraminit.weights.safe_unpickle import SavedTensor
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import ShardKey


def buffers_of(folder: Folder, data_rank: int) -> dict[ShardKey, Source]:
    """Return a data-parallel rank's buffers. Below stage 3, only the first rank saves any."""
    buffers: dict[ShardKey, Source] = {}
    for rank in range(folder.degrees.model):
        if (data_rank, rank) in folder.files[FileKind.MODEL]:
            model, place = folder.model(rank, data_rank), divmod(rank, folder.degrees.tensor)
            for name in model["buffer_names"]:
                if isinstance(value := model["module"].get(name), SavedTensor):
                    buffers[ShardKey(name, *place)] = value.source()
    return buffers


def differing_buffers(folder: Folder) -> list[str]:
    """Return the names of the buffers that some rank saved with other values than the first rank.

    This parses every rank's model file, so only the running job's first rank does it. The other
    ranks get an empty list.
    """
    if not folder.is_stage_3 or (dist.is_initialized() and dist.get_rank()):
        return []
    first, names = buffers_of(folder, 0), dict[str, None]()
    if not first:
        return []
    for rank in range(1, folder.degrees.data):
        for key, buffer in buffers_of(folder, rank).items():
            if key.name not in names and not _are_equal(first.get(key), buffer):
                names[key.name] = None
    return list(names)


def _are_equal(first: Source | None, second: Source) -> bool:
    return first is not None and have_equal_values(first, second, first.dtype)
