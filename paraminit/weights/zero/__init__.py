"""Read what DeepSpeed's `save_checkpoint` wrote, as the whole model that DeepSpeed was given.

Read `save.py` first: it runs the steps. `folder.py` finds the files. `partitions.py` undoes ZeRO's
partitioning, which gives each parameter as a model-parallel rank held it (a shard, see
`shards.py`). `experts.py` and `layers.py` read the files of experts and of a pipeline's layers.
`joining.py` puts the shards together, and `autoep.py` restores the model's own names. `buffers.py`
reads each rank's buffers, and `stage_0.py` detects files of another training step at ZeRO stage 0.

A master is the optimizer's float32 copy of a weight. A tag is the name of one save's folder.
"Stage" with a number is a ZeRO stage, and otherwise a pipeline stage.
"""

from paraminit.weights.zero.folder import (
    LATEST,
    expecting_zero,
    is_zero_file,
    is_zero_folder,
    latest_save,
    latest_tag,
)
from paraminit.weights.zero.save import ZeroSave, open_zero

__all__ = [
    "LATEST",
    "ZeroSave",
    "expecting_zero",
    "is_zero_file",
    "is_zero_folder",
    "latest_save",
    "latest_tag",
    "open_zero",
]
