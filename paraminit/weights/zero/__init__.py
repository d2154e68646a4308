"""What DeepSpeed's `save_checkpoint` wrote, as the whole model that DeepSpeed was given.

`folder.py` finds the files. `partitions.py` undoes ZeRO's cuts, which gives each parameter as a
model-parallel rank held it. `experts.py` and `layers.py` read the files of experts and of a
pipeline's layers. `joining.py` puts the ranks' parts together, and `save.py` runs these steps.
`buffers.py` reads each rank's own buffers, and `stage_0.py` checks that files are of one step.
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
