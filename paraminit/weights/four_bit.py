"""Read a weight that was saved in bitsandbytes' 4 bits, as a source of its values.

The checkpoint has the codes of the flattened weight, packed two to a byte and saved in any dtype.
Beside the codes are their companions: a scale for each quantization block, and a description in
JSON. With double quantization the scales are codes too, and each group of scales has a scale. A
region reads only the quantization blocks, or the groups, that its rows touch. These go through
bitsandbytes' own `dequantize_4bit`, on the CPU.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import STEP, Region, whole
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.weights.codes import read_box
from paraminit.weights.identity import Derived

_DESCRIPTION = "quant_state.bitsandbytes__"
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_BLOCK_SIZES = [1 << power for power in range(5, 13)]


class Damaged(ValueError):
    """A saved 4-bit weight is malformed.

    The first argument is a companion's name, or None for the codes. The second describes the fault.
    """


class FourBit(Derived):
    """The dequantized values of a 4-bit weight. The constructor checks all shapes and dtypes.

    `companions` are keyed by what follows `weight.` in their checkpoint keys.
    """

    def __init__(self, codes: Source, companions: Mapping[str, Source], dtype: torch.dtype) -> None:
        super().__init__(codes, *(companions[name] for name in sorted(companions)))
        self._companions, self.dtype = companions, dtype
        name = next((key for key in companions if key.startswith(_DESCRIPTION)), None)
        if name is None:
            raise Damaged(f"{_DESCRIPTION}*", "is missing")
        self._description = _read_description(name, companions[name])
        self.shape = torch.Size(self._description["shape"])
        self._block: int = self._description["blocksize"]
        self._group: int | None = self._description.get("nested_blocksize")
        self._check_forms(name)
        with torch_ops.plain_torch():  # tensors that are made during an import must not be lazy
            try:
                from bitsandbytes import functional
            except ImportError as error:
                raise ImportError(
                    f"{self.label} is in bitsandbytes' 4 bits. Dequantizing it needs "
                    "`pip install bitsandbytes`."
                ) from error
        self._dequantize, self._state = functional.dequantize_4bit, functional.QuantState

    def read(self, region: Region, out: torch.Tensor) -> None:
        rows, width = region[0], math.prod(self.shape[1:])
        step = max(4 * STEP // width, 1)
        with torch_ops.plain_torch():
            for start in range(rows.start, rows.stop, step):
                stop = min(start + step, rows.stop)
                values = self._values(start * width, stop * width).view(-1, *self.shape[1:])
                values = values[(slice(None), *region[1:])].to(self.dtype)
                out[start - rows.start : stop - rows.start].copy_(values)

    def _values(self, start: int, stop: int) -> torch.Tensor:
        """Dequantize a range of the flattened weight, to the weight's original dtype."""
        description, block, group = self._description, self._block, self._group or 1
        first, end = start // block // group * group, math.ceil(stop / block)
        settings: dict[str, Any] = {}
        if self._group:
            settings["offset"] = torch.tensor(
                description["nested_offset"], dtype=torch.float32, device="cpu"
            )
            settings["state2"] = self._state(
                self._read("nested_absmax", first // group, math.ceil(end / group)),
                code=self._read("nested_quant_map", 0, 256),
                blocksize=group,
                dtype=torch.float32,
            )
        # An odd width takes another kernel, which gives FP4's negative zero another sign.
        width = 1 if self.shape[-1] % 2 else block
        state = self._state(
            self._read("absmax", first, end),
            shape=torch.Size([(end - first) * block // width, width]),
            blocksize=block,
            quant_type=description["quant_type"],
            dtype=_DTYPES[description["dtype"]],
            **settings,
        )
        values = self._dequantize(self._packed(first, end), state)
        return values.view(-1)[start - first * block : stop - first * block]

    def _packed(self, first: int, end: int) -> torch.Tensor:
        """Read the quantization blocks `first` to `end` as a column of bytes, padding the last."""
        codes = self.inputs[0]
        per_block = self._block // 2 // codes.dtype.itemsize
        box = (slice(first * per_block, min(end * per_block, codes.shape[0])), slice(0, 1))
        packed = as_bytes(read_box(codes, box, codes.dtype))
        missing = (end - first) * self._block // 2 - len(packed)
        return torch.nn.functional.pad(packed, (0, missing)).view(-1, 1)

    def _read(self, name: str, start: int, stop: int) -> torch.Tensor:
        source = self._companions[name]
        return read_box(source, (slice(start, stop),), source.dtype)

    def _check_forms(self, description: str) -> None:
        """Raise `Damaged` unless the codes and companions have the expected shapes and dtypes.

        The kernels check no size, and would read past the end of a tensor that is too short.
        """
        codes, blocks = self.inputs[0], math.ceil(self.shape.numel() / self._block)
        length = math.ceil(self.shape.numel() / 2 / codes.dtype.itemsize)
        if codes.shape != (length, 1):
            fault = f"has the shape {tuple(codes.shape)}, where {tuple(self.shape)} values take"
            raise Damaged(None, f"{fault} {(length, 1)}")
        forms = {"absmax": (blocks, torch.float32), "quant_map": (16, torch.float32)}
        if self._group:
            forms["absmax"] = blocks, torch.uint8
            forms["nested_absmax"] = math.ceil(blocks / self._group), torch.float32
            forms["nested_quant_map"] = 256, torch.float32
        for name, (size, dtype) in forms.items():
            if (source := self._companions.get(name)) is None:
                raise Damaged(name, "is missing")
            if (source.shape, source.dtype) != ((size,), dtype):
                actual = f"{source.dtype} of shape {tuple(source.shape)}"
                raise Damaged(name, f"is {actual}, and must be {dtype} of shape {(size,)}")
        if others := sorted(self._companions.keys() - {description, *forms}):
            raise Damaged(others[0], "does not go with the others")


def _read_description(name: str, source: Source) -> dict[str, Any]:
    """Parse and check the JSON that bitsandbytes saves as a tensor of bytes."""
    with torch_ops.plain_torch():
        text = bytes(read_box(source, whole(source.shape), torch.uint8).flatten().tolist())
    try:
        fields = json.loads(text)
        is_valid = (
            fields["quant_type"] in ("nf4", "fp4")
            and name == _DESCRIPTION + fields["quant_type"]
            and fields["dtype"] in _DTYPES
            and fields["blocksize"] in _BLOCK_SIZES
            and fields["shape"]
            and all(
                type(size) is int and size > 0 for size in [*fields["shape"], fields["blocksize"]]
            )
        )
        if is_valid and "nested_blocksize" in fields:
            group, offset = fields["nested_blocksize"], fields["nested_offset"]
            is_valid = type(group) is int and group in _BLOCK_SIZES and type(offset) is float
            is_valid = is_valid and fields["nested_dtype"] == "float32"
    except (ValueError, KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise Damaged(name, "does not describe a 4-bit weight")
    return fields
