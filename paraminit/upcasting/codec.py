"""Encode floating values as stored bytes, and decode them.

A value is stored as `code * 2 ** (scale - 127)`. Codes are kept as uint8, because gloo cannot send
float8, and FSDP2 and DeepSpeed would cast any floating parameter to their own dtype. A 16-bit code
adds a last dimension of two bytes. In this file, scales broadcast against the values.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

STORAGE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16)

BIAS = 127
# Elements per chunk. On the CPU a chunk's temporaries stay in the cache.
_CPU_STEP = 1 << 17
_DEVICE_STEP = 1 << 24


def row_steps(rows: range, row_size: int, elements: int) -> Iterator[slice]:
    """Cut `rows` into runs of at most `elements`, or of one row where that is larger."""
    step = max(elements // max(row_size, 1), 1)
    return (slice(start, min(start + step, rows.stop)) for start in rows[::step])


def _steps(tensor: Tensor) -> Iterator[slice]:
    elements = _CPU_STEP if tensor.is_cpu else _DEVICE_STEP
    return row_steps(range(len(tensor)), math.prod(tensor.shape[1:]), elements)


def _rows(broadcast: Tensor, rows: slice) -> Tensor:
    """Return these `rows` of a tensor that may be broadcast along its first dimension."""
    return broadcast if len(broadcast) == 1 else broadcast[rows]


def codes_shape(shape: Sequence[int], storage: torch.dtype) -> torch.Size:
    return torch.Size(shape if storage.itemsize == 1 else (*shape, storage.itemsize))


def _largest(dtype: torch.dtype, storage: torch.dtype) -> float:
    """Return the largest value that stays finite in `dtype` after rounding to `storage`."""
    mantissa, _ = math.frexp(torch.finfo(storage).max)
    _, exponent = math.frexp(min(torch.finfo(dtype).max, torch.finfo(torch.float32).max))
    return min(math.ldexp(mantissa, exponent), torch.finfo(dtype).max)


def find_scales(values: Tensor, shape: Sequence[int], storage: torch.dtype) -> Tensor:
    """Return the smallest scales that fit `values` into `storage`.

    The result has `shape`, so a scale is shared along the dimensions where `shape` is 1. If a
    channel is read in several parts, its scale is the greatest of the parts' scales.
    """
    peaks = torch.zeros(tuple(shape), dtype=torch.float32, device=values.device)
    shared = [dim for dim, size in enumerate(shape) if size == 1]
    if values.numel():
        for rows in _steps(values):
            sizes = values[rows].float().abs().nan_to_num_(nan=0.0, posinf=0.0)
            _rows(peaks, rows).clamp_(min=sizes.amax(shared, keepdim=True) if shared else sizes)
    # Positive floats are ordered like their bits, so this is ceil(log2(peak / max)), exactly.
    bits = peaks.clamp_(max=_largest(values.dtype, storage)).view(torch.int32)
    top = peaks.new_full((), torch.finfo(storage).max).view(torch.int32)
    return (BIAS - ((top - bits) >> 23)).clamp_(min=1).to(torch.uint8)


def _powers(scales: Tensor) -> Tensor:
    """Return `2 ** (scales - 127)`, by writing the scales into float32's exponent bits."""
    return (scales.to(torch.int32) << 23).view(torch.float32)


def encode(values: Tensor, scales: Tensor | None, storage: torch.dtype) -> Tensor:
    """Return the uint8 codes of `values`. Without `scales`, this is a plain cast."""
    codes = torch.empty(values.shape, dtype=storage, device=values.device)
    if scales is None:
        codes.copy_(values)
    else:
        powers, largest = _powers(scales), _largest(values.dtype, storage)
        for rows in _steps(values):
            part = values[rows].float()
            # e4m3 has no infinity, and saturating would hide one: it becomes NaN.
            special = torch.nan if storage == torch.float8_e4m3fn else part
            part = part.clamp(-largest, largest).where(part.isfinite(), special)
            codes[rows] = part.div_(_rows(powers, rows))
    return (codes if storage.itemsize == 1 else codes.unsqueeze(-1)).view(torch.uint8)


def _as_floats(codes: Tensor, storage: torch.dtype) -> Tensor:
    return codes.view(storage) if storage.itemsize == 1 else codes.view(storage).squeeze(-1)


def decode_traceably(
    codes: Tensor, scales: Tensor | None, storage: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Decode without branching on the values, so that the compiler can trace it."""
    floats = _as_floats(codes, storage)
    if scales is None:
        return floats.to(dtype, copy=True)
    if storage.itemsize == 1:
        return floats.to(dtype).mul_(_powers(scales))
    return (floats * _powers(scales)).to(dtype)


def decode(
    codes: Tensor, scales: Tensor | None, storage: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Return the values of `codes` in `dtype`, by a faster path for float8 on the CPU."""
    plain = type(codes.detach()) is Tensor and codes.is_cpu and codes.numel() > 0
    if plain and storage.itemsize == 1 and not _has_e4m3_nan(codes, storage):
        return _decode_through_half(codes, scales, storage, dtype)
    return decode_traceably(codes, scales, storage, dtype)


def _has_e4m3_nan(codes: Tensor, storage: torch.dtype) -> bool:
    if storage != torch.float8_e4m3fn:
        return False
    return int(codes.max()) == 0xFF or int(codes.view(torch.int8).max()) == 0x7F


def _decode_through_half(
    codes: Tensor, scales: Tensor | None, storage: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """Decode float8 via float16, which torch's CPU kernels convert in vectors and not singly.

    An e5m2 code is the high byte of a float16. The seven low bits of an e4m3 code, put one place
    lower, give a float16 that is 256 times too small, subnormals included.
    """
    e4m3 = storage == torch.float8_e4m3fn
    factors = codes.new_ones(1, dtype=torch.float32) if scales is None else _powers(scales)
    if e4m3:
        factors *= 256
    signed, out = codes.view(torch.int8), codes.new_empty(codes.shape, dtype=dtype)
    for rows in _steps(codes):
        bits = signed[rows].to(torch.int16)
        bits <<= 7 if e4m3 else 8
        if e4m3:
            bits &= ~0x4000  # Clear the second copy of the sign, which sign extension left.
        out[rows] = bits.view(torch.float16).float().mul_(_rows(factors, rows))
    return out
