"""A safetensors file."""

import json
import sys

import torch

from paraminit.tape.geometry import View
from paraminit.weights.checkpoint import Checkpoint, refuse
from paraminit.weights.files import File, FileTensor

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


def open_safetensors(file: File) -> Checkpoint:
    """The library vouches for the header, but does not tell the offsets that are in it."""
    _validate(file)
    length = int.from_bytes(file.head[:_LENGTH_BYTES], "little")
    with file.open() as stream:
        stream.seek(_LENGTH_BYTES)
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    checkpoint = Checkpoint(str(file.path), {})
    for key, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise refuse(file.path, f"{key} has the packed dtype {entry['dtype']}.")
        start = _LENGTH_BYTES + length + entry["data_offsets"][0]
        view = View.contiguous(entry["shape"])
        checkpoint.tensors[key] = FileTensor(file, start, view, DTYPES[entry["dtype"]])
    return checkpoint


def _validate(file: File) -> None:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError(f"Reading {file.path} needs `pip install safetensors`.") from error
    if sys.byteorder != "little":
        raise refuse(file.path, "this machine is big-endian. Pass a state dict instead.")
    try:
        with safe_open(file.path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise refuse(
            file.path,
            f"its {file.size} bytes are truncated, or its header is damaged ({error}). "
            "Download or save it again.",
        ) from error
