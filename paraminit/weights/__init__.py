"""Open checkpoints of any format as named sources, of which any region can be read alone.

Read `opening.py` first, and then `checkpoint.py`. `saves.py` chooses among the saves in a folder,
`formats.py` picks the reader for a file, and `files.py` reads the bytes. `zero/` reads DeepSpeed's
saves. `deferral/` makes other libraries' readers return placeholders. This folder knows nothing of
modules, and runs no collective.

Terms:

- A sample is a few values of a tensor, which are cheap to read and compare (`identity.py`).
- A source's `place` is equal in two processes only if both read the same bytes (`places.py`).
- A `nesting.KeyPath` is the keys that lead to a value in nested dicts. Variables call it `place`
  too, but the two are unrelated.
- A pin keeps a file's bytes readable after its name is removed or reused (`pinning.py`).
- Codes are the low-precision numbers of a quantized tensor, before their scales are applied.
"""

from paraminit.weights.checkpoint import Checkpoint
from paraminit.weights.opening import Weights, open_weights

__all__ = ["Checkpoint", "Weights", "open_weights"]
