"""torch's CPU random stream: skip a fill without making it, and make any slice of it later."""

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
