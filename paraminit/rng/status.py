"""Which kernels this process uses, and why."""

import dataclasses
import functools
import hashlib

import torch

from paraminit._compat import torch_rng
from paraminit.rng import rules
from paraminit.rng.draw import FLOATS
from paraminit.rng.native import kernel


@dataclasses.dataclass(frozen=True)
class KernelStatus:
    """Which code makes random values in this process. `reason` explains `name`."""

    name: str
    """The kernel in use: "native-avx512" or "native-avx2" if it jumps and makes the values,
    "native-jump" if torch makes the normal values, or "torch" if there is no native kernel."""
    reason: str
    checks: tuple[tuple[str, str], ...]
    """Each kind and dtype checked so far, with its sampler: "native", "torch" or "no rule"."""
    fingerprint: str
    """A hash that differs between processes whose torch makes different values from one seed."""


def kernel_status() -> KernelStatus:
    """Load and check the kernels, if that has not happened yet, and describe the outcome."""
    for kind in ("normal", "uniform"):
        rules.plan_draw(kind, torch.float32, 16, (0.0, 1.0), True)
    checks = {}
    for (kind, dtype, wide), rule in rules.checked.copy().items():
        suffix = "-wide" if wide else ""
        checks[f"{kind}{suffix} {str(dtype).removeprefix('torch.')}"] = _outcome(rule)
    if kernel().library is None:
        name, reason = "torch", kernel().reason
    elif not kernel().has_samplers:
        name, reason = "native-jump", "the native samplers need AVX2 and torch's headers"
    elif checks["normal float32"] != "native":
        name, reason = "native-jump", "the native normal sampler does not match this torch's"
    else:
        name = f"native-{kernel().vectors}"
        reason = f"matches torch {torch.__version__} bit for bit"
    return KernelStatus(name, reason, tuple(sorted(checks.items())), _fingerprint())


def _outcome(rule: rules.DrawRule | None) -> str:
    if rule is None:
        return "no rule"
    return "native" if rule.variant else "torch"


@functools.cache
def _fingerprint() -> str:
    """Return the CPU's instruction set, and a hash of torch's random values for a fixed seed."""
    digest = hashlib.sha256()
    with torch_rng.without_modes():
        generator = torch.Generator("cpu").manual_seed(3)
        for dtype in FLOATS:
            values = torch.empty(2, 1029, dtype=dtype, device="cpu")
            values[0].normal_(0.0137, 1.7093, generator=generator)
            values[1].uniform_(-0.7311, 1.9173, generator=generator)
            digest.update(torch_rng.state_bytes(values))
    # torch runs its AVX2 samplers on AVX512 machines too, so such ranks can work together.
    capability = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX2")
    return f"{capability}-{digest.hexdigest()[:12]}"
