import shutil

import numpy as np
import pytest
import torch

from paraminit.rng import plan_draw

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
needs_avx2 = pytest.mark.skipif(
    not shutil.which("c++") or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs a C++ compiler and AVX2",
)


def seeded(seed=0, used=0):
    generator = torch.Generator().manual_seed(seed)
    torch.rand(used, generator=generator)
    return generator


def planned(kind, numel, dtype=torch.float32, params=(0.25, 1.3)):
    draw = plan_draw(kind, dtype, numel, params, True)
    assert draw is not None
    return draw


def eager(draw, generator):
    whole = torch.empty(draw.numel, dtype=draw.dtype)
    return getattr(whole, f"{draw.kind}_")(*draw.params, generator=generator)


def same_bits(a, b):
    """Stricter than `torch.equal`, which takes -0.0 for 0.0."""
    a, b = (t.flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def about_to_give(outputs):
    """A generator whose next 32-bit outputs are these (at most 623)."""
    target = word = np.array(outputs, np.uint32)
    for shift, mask in [(-18, 2**32 - 1), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 2**32 - 1)]:
        for _ in range(5):
            word = target ^ (word << shift if shift > 0 else word >> -shift) & np.uint32(mask)
        target = word
    state = seeded(used=1).get_state()
    state.numpy()[32 : 32 + 8 * len(word)].view(np.uint64)[:] = word
    return torch.Generator().set_state(state)
