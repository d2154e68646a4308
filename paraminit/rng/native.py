"""The ctypes bindings of the native kernel, and the choice between its jump and numpy's.

The functions here treat a draw as "endless": they ignore its size. If that size is no multiple of
16, `normal_` draws its last 16 elements a second time, and the callers must handle those.
"""

import ctypes
import functools
import os
import struct
import threading
from typing import NamedTuple

import numpy as np
import torch

from paraminit._compat import torch_rng
from paraminit.rng import build, jump
from paraminit.rng.draw import Bounds, Draw

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_REQUEST = struct.Struct("=12q2d")  # `Request` in kernel.cpp
_SPARSE, _SEARCH = struct.Struct("=2q2d"), struct.Struct("=6q2d")  # in sparse.h


class Variant(NamedTuple):
    """The ways in which `uniform_` differs between builds of torch; see samplers.h."""

    fuses: bool  # whether it scales a sample with a fused multiply-add
    wraps: bool  # whether a value that rounds to the upper end becomes the lower end


class Rows(NamedTuple):
    """Some rows of a draw. Row r has `columns` elements, from `start + r * stride` on."""

    start: int
    rows: int
    columns: int
    stride: int

    @property
    def stop(self) -> int:
        return self.start + (self.rows - 1) * self.stride + self.columns


class Kernel(NamedTuple):
    """The jump function in use, and the native library. If that is None, `reason` says why."""

    move_window: torch_rng.MoveWindow
    library: ctypes.CDLL | None
    reason: str

    @property
    def has_samplers(self) -> bool:
        return hasattr(self.library, "fill")

    @property
    def vectors(self) -> str:
        """The instruction set of the samplers."""
        assert self.library is not None
        return "avx512" if self.library.vector_bits() == 512 else "avx2"


_first_use = threading.Lock()


@functools.cache
def kernel() -> Kernel:
    """Return the native kernel if it builds and its jump is right, or else the numpy fallback."""
    with _first_use:
        return _choose()


@functools.cache
def _choose() -> Kernel:
    choice = os.environ.get("PARAMINIT_KERNEL") or "auto"
    if choice not in ("auto", "torch"):
        raise ValueError(f"PARAMINIT_KERNEL is {choice!r}. Set it to 'auto' or 'torch'.")
    if choice == "torch":
        return Kernel(jump.move_window, None, "PARAMINIT_KERNEL=torch")
    try:
        library = _declare(build.load_library())
    except build.BuildError as error:
        return Kernel(jump.move_window, None, str(error))
    if not _jumps_as_torch_steps(library.move_window):
        return Kernel(jump.move_window, None, "the native jump does not match torch's generator")
    return Kernel(library.move_window, library, "")


def _declare(library: ctypes.CDLL) -> ctypes.CDLL:
    """Give the library the characteristic polynomial, and declare its functions' C types."""
    gaps = jump.term_gaps()
    library.set_polynomial((ctypes.c_int * len(gaps))(*gaps), len(gaps))
    library.move_window.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    library.move_window.restype = None
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.mixed_sum.argtypes = [pointer, number, pointer, number, number, number]
    library.mixed_sum.restype = number
    if hasattr(library, "fill"):
        library.outside.argtypes, library.outside.restype = [pointer] * 4, number
        library.gather.argtypes = [pointer, pointer, pointer, number, pointer]
    return library


def _jumps_as_torch_steps(move_window: torch_rng.MoveWindow) -> bool:
    """Return whether `move_window` leaves a generator in the state that torch's steps do."""
    count = 270_001  # far enough to be jumped
    with torch_rng.without_modes():
        generator = torch.Generator("cpu").manual_seed(1)
        state = generator.get_state()
        if state.numel() != torch_rng.STATE_BYTES:
            return False
        torch_rng.advance(state, count, move_window)
        torch.empty(count, dtype=torch.uint8, device="cpu").random_(generator=generator)
        return torch_rng.state_bytes(state) == torch_rng.state_bytes(generator.get_state())


def can_store(drawn: torch.dtype, stored: torch.dtype) -> bool:
    """Return whether the samplers can write a draw of dtype `drawn` straight into `stored`."""
    return stored in FORMATS and drawn in (stored, torch.float32)


def sample(
    draw: Draw, variant: Variant, anchor: bytes, offset: int, rows: Rows, out: torch.Tensor
) -> None:
    """Write `rows` of an endless draw that begins `offset` words after the state `anchor`."""
    library = kernel().library
    assert library is not None
    request = _REQUEST.pack(
        torch_rng.words_used(anchor) + offset,
        *rows,
        out.data_ptr(),
        out.stride(0),
        FORMATS[draw.dtype],
        FORMATS[out.dtype],
        draw.kind == "normal",
        *variant,
        *draw.params,
    )
    library.fill(anchor, request)


def outside(
    draw: Draw, anchor: bytes, offset: int, rows: Rows, end: int, threshold: int, bounds: Bounds
) -> np.ndarray:
    """Return the out-of-bounds indices below `end`, among `rows` of an endless normal draw.

    A pair of elements is computed only if its uniform sample is at least `threshold`.
    """
    library = kernel().library
    assert library is not None
    out = np.empty(rows.rows * rows.columns + 1, np.int64)  # few of its pages are ever touched
    search = _SEARCH.pack(*rows, end, threshold, *bounds)
    return out[: library.outside(anchor, _sparse(draw, anchor, offset), search, out.ctypes.data)]


def gather(draw: Draw, anchor: bytes, offset: int, indices: np.ndarray) -> np.ndarray:
    """Return elements of an endless normal draw, for indices in the order that `outside` gives."""
    library = kernel().library
    assert library is not None
    out, sparse = np.empty(len(indices), np.float32), _sparse(draw, anchor, offset)
    library.gather(anchor, sparse, indices.ctypes.data, len(indices), out.ctypes.data)
    return out


def mixed_sum(bits: torch.Tensor, starts: np.ndarray, step: int) -> int:
    """Return the native version of ranks/checksum.py's sum, for contiguous host integers."""
    library = kernel().library
    assert library is not None
    rows = (starts.ctypes.data, starts.size, bits.numel() // starts.size)
    return library.mixed_sum(bits.data_ptr(), bits.element_size(), *rows, step)


def _sparse(draw: Draw, anchor: bytes, offset: int) -> bytes:
    return _SPARSE.pack(torch_rng.words_used(anchor) + offset, FORMATS[draw.dtype], *draw.params)
