"""torch's CPU random stream: skip a random fill without running it, and make any slice later.

torch's CPU generator is a Mersenne Twister (MT19937), which yields 32-bit "words". A random fill
uses a fixed number of words for each element, so the place of every element in the stream is known.
`skip` jumps a generator past a fill, and `fill` jumps to a slice and makes only its values.

- A `Draw` describes one random fill: its kind, dtype, size and parameters.
- A `Position` is a generator state: an "anchor", which is a saved state, plus an offset in words.
- A "window" is the 624 words of the twister's state.
- The "native kernel" is the C++ code in kernel/, which is compiled at first use. Without it, numpy
  does the jumps and torch makes the values. The results are the same.

Read draw.py and position.py first, and then skipping.py and slices.py.
"""

from paraminit.rng.draw import Bounds, Draw
from paraminit.rng.memory import allocate
from paraminit.rng.position import DevicePosition, Position
from paraminit.rng.rejection import Rounds
from paraminit.rng.rules import plan_draw
from paraminit.rng.skipping import skip
from paraminit.rng.slices import fill
from paraminit.rng.status import KernelStatus, kernel_status

__all__ = [
    "Bounds",
    "DevicePosition",
    "Draw",
    "KernelStatus",
    "Position",
    "Rounds",
    "allocate",
    "fill",
    "kernel_status",
    "plan_draw",
    "skip",
]
