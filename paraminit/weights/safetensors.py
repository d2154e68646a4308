"""Read a safetensors file: the length of a JSON header, the header, and the tensors back to back.

The safetensors library does not expose the offsets in the header. It also maps the whole file to
check it, which fails under a limit on the address space. So the header is parsed and checked here.
"""

import json
import math
import sys
from typing import Any, NamedTuple

import torch

from paraminit.base.source import Source
from paraminit.base.text import unique_keys
from paraminit.base.views import View
from paraminit.weights.checkpoint import Checkpoint, load_error
from paraminit.weights.files import File, FileTensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def is_safetensors(file: File) -> bool:
    return file.head[_LENGTH_BYTES:].startswith(b'{"')


class Contents(NamedTuple):
    """The tensors of a safetensors file, and the `__metadata__` of its header."""

    tensors: dict[str, Source]
    metadata: Any


def open_safetensors(file: File) -> Checkpoint:
    tensors, metadata = read_safetensors(file)
    # This is how safetensors' `save_model` notes the names that it leaves out.
    noted = metadata.items() if isinstance(metadata, dict) else ()
    tied = {name: key for name, key in noted if isinstance(key, str) and key in tensors}
    return Checkpoint(str(file.path), tensors, tied=tied)


def read_safetensors(file: File, start: int = 0) -> Contents:
    """Parse and check the safetensors data that runs from byte `start` to the end of `file`."""
    if sys.byteorder != "little":
        raise load_error(file.path, "this machine is big-endian. Pass a state dict instead.")
    try:
        header, data = _read_header(file, start)
        metadata = header.pop("__metadata__", None)
        tensors = {key: _tensor(file, data, key, entry) for key, entry in header.items()}
        _check_back_to_back([entry["data_offsets"] for entry in header.values()], file.size - data)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise load_error(
            file.path,
            f"its {file.size} bytes are truncated, or its header is damaged ({error}). "
            "Download or save it again.",
        ) from error
    return Contents(tensors, metadata)


def _read_header(file: File, start: int) -> tuple[dict[str, Any], int]:
    """Return the parsed header, and the offset at which the tensors begin."""
    with file.open() as stream:
        stream.seek(start)
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        data = start + _LENGTH_BYTES + length
        if length > _MAX_HEADER_BYTES or data > file.size:
            raise ValueError(f"it claims a header of {length} bytes")
        return json.loads(stream.read(length), object_pairs_hook=unique_keys), data


def _tensor(file: File, data: int, key: str, entry: dict[str, Any]) -> Source:
    name, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if name not in DTYPES:
        raise load_error(file.path, f"{key} has the dtype {name}, which is packed or unknown.")
    if any(type(number) is not int or not 0 <= number < 2**63 for number in (*shape, begin, end)):
        raise ValueError(f"{key} has a size that is not a whole number")
    if end - begin != math.prod(shape) * DTYPES[name].itemsize:
        raise ValueError(f"the bytes of {key} do not fit its shape")
    return FileTensor(file, data + begin, View.contiguous(shape), DTYPES[name])


def _check_back_to_back(spans: list[list[int]], size: int) -> None:
    """Raise unless the tensors' byte ranges cover `size` bytes without gap or overlap."""
    reached = 0
    for begin, end in sorted(spans):
        if begin != reached:
            raise ValueError("its tensors overlap or leave a gap")
        reached = end
    if reached != size:
        raise ValueError(f"its tensors take {reached} bytes, and it has {size} for them")
