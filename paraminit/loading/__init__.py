"""Load checkpoints into a model: decide which tensor goes where, and read this rank's shard.

Read `load.py` first. It lists the model's entries (`entries.py`), matches each checkpoint to them
(`matching.py`), and runs the modules' load hooks (`hooks.py`). It then checks that the load does
not come too late (`order.py`) and that nothing is left over (`accounting.py`). Only after that does
it change the model (`transfers.py`). A `Load` is run by `lazily.py` for `paraminit.load`, and by
fill/transaction.py for `materialize(weights=...)`.

Terms:

- An entry is one item of the model's state dict. It has a name, and a checkpoint tensor has a key.
  `Entry.key` is something else: the last part of the name, such as `weight`.
- A network is a module that a checkpoint may have been saved from: the model, or one inside it.
- A head is an output part that fine-tuning may add or leave out (`heads.py`).
- A stray key has no place in the model, and is not known to be harmless.
- Notes are the records that paraminit keeps on a module, such as what was loaded into it
  (`managed/notes.py`).
- Inside `engines.Unmodified.shown()`, the model has the names and shapes that it had before an
  engine split it. A load is planned there. The live model is the model as the engine runs it.
"""

from paraminit.loading.lazily import load_lazily
from paraminit.loading.load import Load, Mismatch, check_options
from paraminit.loading.outcome import CheckpointOrigin, checkpoint_origin
from paraminit.loading.rename import Rename

__all__ = [
    "CheckpointOrigin",
    "Load",
    "Mismatch",
    "Rename",
    "check_options",
    "checkpoint_origin",
    "load_lazily",
]
