"""Find the quantized tensors of a checkpoint, and replace them with sources of their values.

The keys are grouped by layer. In each layer, the dtypes show which tensors are codes, and the names
show which are their scales. `quantization_config` gives the method and the size of a quantization
block. Codes whose scales are understood are dequantized as they are read, and all other codes are
refused.
"""

import dataclasses
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.weights.checkpoint import Checkpoint, load_error
from paraminit.weights.codes import Fp4, Scaled, Transposed, read_box
from paraminit.weights.four_bit import Damaged, FourBit

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "mxfp4")
_USUAL_BLOCK = 128
# These tensors describe a layer's activations, and mean nothing once its weight is dequantized.
_OF_ACTIVATIONS = re.compile(
    r"(.*_)?(input|output|activation)_(scale|scale_ub|zero_point)|[kv]_scale"
    r"|scale_input|qscale_act|comfy_quant|scaled_fp8"
)
_OF_4_BITS = re.compile(r"weight\.((nested_)?(absmax|quant_map)|quant_state\.)")
_OF_CACHE = re.compile(r"[qkv]_(scale|zero_point)")
_COMFY_MARKER = "scaled_fp8"
# These patterns of keys serve only to name the method in an error, where no config does.
_SIGNS = {
    r"\.g_idx$": "GPTQ",
    r"\.qweight$": "GPTQ or AWQ",
    r"bitsandbytes|\.absmax$|\.SCB$": "bitsandbytes",
    r"\.weight_packed$": "compressed-tensors",
    r"\.weight_scale_2$": "NVFP4",
}


def has_code_dtype(source: Source) -> bool:
    """Return whether `source` has a dtype that quantized weights are saved in, and is no scalar."""
    dtype = source.dtype
    is_narrow = dtype.itemsize <= (1 if dtype.is_floating_point else 4)
    return is_narrow and dtype != torch.bool and bool(source.shape)


def may_be_quantized(checkpoint: Checkpoint) -> bool:
    """Return whether any weight looks like codes, or like the scales of a 4-bit weight.

    A vector of bytes, such as a generator's state, counts only if its key contains "weight".
    """
    return any(
        (has_code_dtype(source) and (len(source.shape) > 1 or "weight" in key))
        or key.endswith("weight.absmax")
        for key, source in checkpoint.weights().items()
    )


def quantized_layers(checkpoint: Checkpoint) -> list[list[str]]:
    """Return the keys of each layer that has codes, without those about its activations."""
    if not may_be_quantized(checkpoint):
        return []
    return [
        [layer.stem + name for name in layer if not _OF_ACTIVATIONS.fullmatch(name)]
        for layer in _layers(checkpoint)
        if any(map(has_code_dtype, layer.values())) or any(map(_OF_4_BITS.match, layer))
    ]


def companions_of_4_bits(checkpoint: Checkpoint) -> dict[str, dict[str, Source]]:
    """Return the companions of each weight in bitsandbytes' 4 bits, by the weight's key."""
    by_weight = {f"{layer.stem}weight": layer.companions() for layer in _layers(checkpoint)}
    return {key: companions for key, companions in by_weight.items() if companions}


def dequantized(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Checkpoint:
    """Return the checkpoint with sources of values in place of its codes and scales.

    The values have `dtype`, which by default is the dtype of the other weights.
    """
    if not may_be_quantized(checkpoint):
        return checkpoint
    config = checkpoint.quantization
    is_known = _method(config) in _METHODS or _is_in_4_bits(config)
    if config and (not is_known or config.get("transform_config")):
        codes = (key for key, source in checkpoint.tensors.items() if has_code_dtype(source))
        raise cannot_dequantize(checkpoint, next(codes, next(iter(checkpoint.tensors))))
    dtype = dtype or _usual_dtype(checkpoint)
    tensors, count = {}, 0
    for layer in _layers(checkpoint):
        replaced = layer.dequantize(dtype)
        count += replaced
        for name, source in layer.items():
            is_of_cache = config.get("kv_cache_scheme") and _OF_CACHE.fullmatch(name)
            is_marker = name == _COMFY_MARKER and has_code_dtype(source)
            if not (is_of_cache or is_marker or (replaced and _OF_ACTIVATIONS.fullmatch(name))):
                tensors[layer.stem + name] = source
    if not count:
        return checkpoint
    tensors |= {key: checkpoint.tensors[key] for key in sorted(checkpoint.optimizer)}
    notes = [*checkpoint.notes, f"{count} quantized tensor(s) were dequantized."]
    return dataclasses.replace(checkpoint, tensors=tensors, notes=notes, quantization={})


def cannot_dequantize(checkpoint: Checkpoint, key: str, cause: str = "") -> WeightsError:
    """Return the error for codes under `key` that paraminit cannot dequantize."""
    config, source = checkpoint.quantization, checkpoint.tensors[key]
    named = (
        name
        for sign, name in _SIGNS.items()
        if any(map(re.compile(sign).search, checkpoint.tensors))
    )
    method = _method(config) or next(named, "an unknown method")
    variant = config.get("format") or (config.get("load_in_4bit") and "4-bit")
    if config.get("transform_config"):
        variant = "with transforms"
    return load_error(
        checkpoint.label,
        f"it is quantized with {method}{f' ({variant})' if variant else ''}: {key} holds "
        f"{source.dtype} codes{cause}. paraminit dequantizes only scaled fp8 and int8, MXFP4, and "
        "bitsandbytes' 4 bits with all their scales. Load the unquantized release of this model, "
        "or dequantize it with the library that made it and save the result.",
    )


class _Layer(dict[str, Source]):
    """The tensors of one module, by their names in it. `stem` is the prefix of their keys."""

    def __init__(self, checkpoint: Checkpoint, stem: str) -> None:
        self.checkpoint, self.stem = checkpoint, stem

    def dequantize(self, dtype: torch.dtype) -> int:
        """Replace codes and scales with values, in place. Return how many weights were replaced."""
        count = int(self._four_bit(dtype))
        for name in [name for name, source in self.items() if has_code_dtype(source)]:
            if name in self:
                count += self._mxfp4(name, dtype) or self._scaled(name, dtype)
        for name, source in self.items():
            if has_code_dtype(source) and len(source.shape) > 1:
                self._check_is_plain(name)
        return count

    def companions(self) -> dict[str, Source]:
        """Return the tensors under `weight.` if the weight is in bitsandbytes' 4 bits.

        bitsandbytes may save its codes in a floating dtype, so only the companions reveal them.
        """
        if not any(map(_OF_4_BITS.match, self)):
            return {}
        under = (name for name in self if name.startswith("weight."))
        return {name.removeprefix("weight."): self[name] for name in under}

    def _four_bit(self, dtype: torch.dtype) -> bool:
        """Dequantize the weight if it is in bitsandbytes' 4 bits, and return whether it was."""
        config, codes = self.checkpoint.quantization, self.get("weight")
        if not (companions := self.companions()):
            if codes is not None and _is_in_4_bits(config) and codes.shape[1:] == (1,):
                if str(codes.dtype) == f"torch.{config.get('bnb_4bit_quant_storage') or 'uint8'}":
                    raise self._refuse("weight", f", and {self.stem}weight.absmax is missing")
            # bitsandbytes can also quantize a parameter of another name, such as fused experts.
            if state := next((name for name in self if name.startswith("bitsandbytes__")), None):
                raise self._refuse(state, " that describe a parameter which is no layer's weight")
            return False
        if codes is None:
            raise load_error(self.checkpoint.label, f"{self.stem}weight has scales, but no codes.")
        try:
            self["weight"] = FourBit(codes, companions, dtype)
        except Damaged as error:
            name, fault = error.args
            culprit = f"{self.stem}weight.{name}" if name else "it"
            raise self._refuse("weight", f", and {culprit} {fault}") from None
        for name in companions:
            del self[f"weight.{name}"]
        return True

    def _mxfp4(self, name: str, dtype: torch.dtype) -> bool:
        """Dequantize `name` if it is in MXFP4, and return whether it was.

        gpt-oss saves a weight of (experts, inputs, outputs) as (experts, outputs, groups, 16
        bytes).
        """
        weight, blocks = name.removesuffix("_blocks"), self[name]
        if weight == name or blocks.dtype != torch.uint8:
            return False
        scales = self.pop(f"{weight}_scales", None)
        fits = scales and scales.shape == blocks.shape[:-1] and scales.dtype == torch.uint8
        if scales is None or not fits or len(blocks.shape) != 4:
            raise self._refuse(name, f", and no {weight}_scales that fit them")
        block = (1, 1, 2 * blocks.shape[-1])
        del self[name]
        self[weight] = Transposed(Scaled(Fp4(blocks, 2), scales, None, block, torch.float32, dtype))
        return True

    def _scaled(self, name: str, dtype: torch.dtype) -> bool:
        """Dequantize `name` if it has fp8 or int8 codes with scales, and return whether it had."""
        codes, is_weight = self[name], name == "weight"
        of_blocks, other_scales = [f"{name}_scale_inv"], [f"{name}_scale"]
        if is_weight:
            of_blocks += ["scale", "qscale_weight"]
            other_scales.append("scale_weight")
        names = [*of_blocks, *other_scales]
        scale = next((candidate for candidate in names if candidate in self), None)
        is_known = codes.dtype == torch.int8 or codes.dtype.is_floating_point
        if scale is None or not is_known or len(codes.shape) < 2:
            return False
        scales, zeros = self.pop(scale), self.pop(f"{name}_zero_point", None)
        self._check_alone(name)
        if codes.dtype == torch.int8 and scale in of_blocks:
            if scale == "scale" and not self.checkpoint.quantization and scales.dtype.itemsize > 1:
                raise self._refuse(name, ", and no config says whether they have 4 or 8 bits")
            codes = Fp4(codes)
        block = _block(codes.shape, scales.shape, self.checkpoint.quantization)
        if block is None or (zeros is not None and zeros.shape != scales.shape):
            raise self._refuse(name, f", and {scale} of shape {tuple(scales.shape)} does not fit")
        precision = torch.float32
        if scale == f"{name}_scale" and self._rounds_to_scale(codes, scales):
            precision = scales.dtype
        self[name] = Scaled(codes, scales, zeros, block, precision, dtype)
        return True

    def _rounds_to_scale(self, codes: Source, scales: Source) -> bool:
        """Return whether the stock code multiplies in the 16-bit dtype of the scales.

        compressed-tensors does so. But transformers dequantizes fp8 experts itself, in float32.
        """
        is_expert = codes.dtype.is_floating_point and re.search(r"experts\.\d+\.", self.stem)
        return scales.dtype in (torch.float16, torch.bfloat16) and not is_expert

    def _check_alone(self, name: str) -> None:
        """Raise if an unknown tensor lies beside the codes, since it may change what they mean."""
        for other, source in self.items():
            is_about_it = other != name and (name == "weight" or other.startswith(name))
            if other == "comfy_quant" and not (kind := _comfy_format(source)).startswith("float8"):
                raise self._refuse(name, f" in ComfyUI's format {kind}")
            if is_about_it and "bias" not in other and not _OF_ACTIVATIONS.fullmatch(other):
                raise self._refuse(name, f", with {self.stem}{other}")

    def _check_is_plain(self, name: str) -> None:
        """Raise unless `name` is a table of integers, or a weight that was only cast to fp8."""
        dtype = self[name].dtype
        beside = [other for other in self if "scale" in other or other.startswith(f"{name}.")]
        if name == "weight":
            beside += [
                other for other in self if "bias" not in other and self[other].dtype != dtype
            ]
        if beside and (name.startswith("weight") or name not in beside):
            raise self._refuse(name, f", with {self.stem}{beside[0]}")
        if dtype.is_floating_point and self.checkpoint.quantization:
            raise self._refuse(name, ", and their scales are missing")

    def _refuse(self, name: str, cause: str) -> WeightsError:
        return cannot_dequantize(self.checkpoint, self.stem + name, cause)


def _layers(checkpoint: Checkpoint) -> Iterator[_Layer]:
    stems = defaultdict(list)
    for key in checkpoint.weights():
        # bitsandbytes and torchao put a weight's companions under the weight's own name.
        head = re.sub(r"(?<![^.])weight\..*|[^.]*$", "", key)
        stems[head].append(key)
    for stem, keys in stems.items():
        layer = _Layer(checkpoint, stem)
        layer.update({key.removeprefix(stem): checkpoint.tensors[key] for key in keys})
        yield layer


def _block(shape: torch.Size, grid: torch.Size, config: Mapping[str, Any]) -> list[int] | None:
    """Return how many codes each scale covers along each dimension, or None if nothing fits.

    `shape` is that of the codes, and `grid` that of the scales. The last quantization blocks may be
    cut short.
    """
    if grid.numel() == 1:
        return list(shape)
    if len(grid) < len(shape):  # one scale for each expert or each output channel
        is_leading = grid == shape[: len(grid)]
        return [1] * len(grid) + list(shape[len(grid) :]) if is_leading else None
    if len(grid) > len(shape) or not grid.numel():
        return None

    def fits(block: list[int]) -> bool:
        return all(
            -(-size // n) == count for size, n, count in zip(shape, block, grid, strict=True)
        )

    groups = [
        entry for entry in (config.get("config_groups") or {}).values() if type(entry) is dict
    ]
    stated = [config.get("weight_block_size")]
    stated += [(group.get("weights") or {}).get("block_structure") for group in groups]
    even = [max(size // count, 1) for size, count in zip(shape, grid, strict=True)]
    outer = [1] * (len(shape) - 2)
    choices = [[*outer, *block] for block in stated if isinstance(block, list) and len(block) == 2]
    if all(n == size or not n & (n - 1) for n, size in zip(even, shape, strict=True)):
        choices.append(even)
    return next(filter(fits, [*choices, [*outer, _USUAL_BLOCK, _USUAL_BLOCK], even]), None)


def _method(config: Mapping[str, Any]) -> str:
    is_old_bnb = config.get("load_in_4bit") or config.get("load_in_8bit")
    return str(config.get("quant_method") or ("bitsandbytes" if is_old_bnb else "")).lower()


def _is_in_4_bits(config: Mapping[str, Any]) -> bool:
    return _method(config) == "bitsandbytes" and bool(config.get("load_in_4bit"))


def _comfy_format(note: Source) -> str:
    """Return a layer's format from ComfyUI's JSON description, which is a tensor of bytes."""
    with torch_ops.plain_torch():
        text = bytes(read_box(note, whole(note.shape), torch.uint8).flatten().tolist())
    try:
        return str(json.loads(text)["format"])
    except (ValueError, KeyError, TypeError):
        return "of an unknown kind"


def _usual_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the floating dtype that most elements of the unquantized weights have."""
    sizes: Counter[torch.dtype] = Counter()
    packed = companions_of_4_bits(checkpoint)
    for key, source in checkpoint.weights().items():
        is_value = not (key in packed or key.rpartition(".")[0] in packed or "scale" in key)
        if source.dtype.is_floating_point and not has_code_dtype(source) and is_value:
            sizes[source.dtype] += source.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
