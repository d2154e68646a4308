"""Compare a norm with its fast form, on random stand-in tensors.

The layer's own tensors are never read, since they may be lazy or sharded. Random stand-ins also
test more: a new norm's weights are all 1, which hides most differences.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paraminit import engines
from paraminit._compat.torch_dist import is_flattened
from paraminit._compat.torch_module import parameters_of
from paraminit._compat.torch_ops import no_dispatch_modes
from paraminit.modules.copying import shallow_copy
from paraminit.norms.kernels import DTYPES
from paraminit.norms.reclass import original_class

# The allowed error, relative to a sample's L2 norm: a few roundings in the coarsest dtype.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The samples' magnitudes: from so small that eps dominates, to so large that a clamp would show.
_SCALES = (1e-4, 1e-3, 3e-2, 1.0, 50.0)


class Mismatch(Exception):
    """The two forwards differ, or could not be compared."""


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Turn off the caller's modes and warnings, and restore torch's generator afterwards."""
    with (
        no_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def compare(layer: nn.Module, fast: type, settings: dict[str, Any], device: torch.device) -> None:
    """Raise `Mismatch` unless the class `fast`, with `settings`, computes what `layer` does."""
    # Neither the input's number of dimensions nor the training mode may make a difference.
    pairs = _dtype_pairs(settings)
    cases = [(2, False, pairs[0]), *((4, True, dtypes) for dtypes in pairs)]
    with _isolated(device):
        for ndim, training, dtypes in cases:
            mode = {"training": training}
            expected = _run(layer, original_class(layer), mode, ndim, dtypes, device)
            actual = _run(layer, fast, settings | mode, ndim, dtypes, device)
            tolerance = max(_TOLERANCE[dtype] for dtype in dtypes if dtype)
            for name in expected:
                _assert_close(name, expected[name], actual[name], tolerance)


def output_dtypes(layer: nn.Module) -> dict[tuple[torch.dtype, torch.dtype | None], torch.dtype]:
    """Return the output dtype of `layer` for each pair of input and weight dtypes."""
    cpu, cls = torch.device("cpu"), original_class(layer)
    with _isolated(cpu):
        return {
            dtypes: _run(layer, cls, {}, 2, dtypes, cpu)["output"].dtype
            for dtypes in itertools.product(DTYPES, DTYPES if _parameter_shapes(layer) else [None])
        }


def _dtype_pairs(settings: dict[str, Any]) -> list[Any]:
    """Return the pairs of input and weight dtypes to check."""
    if "_formula" in settings:
        return list(settings["_formula"].dtypes)
    return [(dtype, dtype) for dtype in DTYPES]


def _parameter_shapes(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    if isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        size = (layer.num_channels,) if isinstance(layer, nn.GroupNorm) else layer.normalized_shape
        return {name: size for name in ("weight", "bias") if _has_tensor(layer, name)}
    if (weight := getattr(layer, "weight", None)) is None:
        return {}
    if is_flattened(weight):
        raise Mismatch("FSDP1 has flattened its weight; change the norms before wrapping the model")
    shape = tuple(engines.whole_shape(weight))
    if len(shape) != 1 or shape == (0,):
        raise Mismatch(f"its weight has the shape {shape}, not that of one row")
    return {"weight": shape}


def _has_tensor(layer: nn.Module, name: str) -> bool:
    """Return whether `layer` has this tensor, without computing a parametrized one."""
    return name in getattr(layer, "parametrizations", ()) or getattr(layer, name, None) is not None


def _run(
    layer: nn.Module,
    cls: type,
    settings: dict[str, Any],
    ndim: int,
    dtypes: tuple[torch.dtype, torch.dtype | None],
    device: torch.device,
) -> dict[str, Tensor]:
    """Return the output and gradients of a copy of `layer` with class `cls`, without its hooks."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    shapes = _parameter_shapes(layer)
    tensors = {name: draw(shape).to(device, dtypes[1]) for name, shape in shapes.items()}
    x = draw(_input_shape(layer, shapes, ndim)).add_(0.5)
    for sample, scale in zip(x, _SCALES, strict=True):
        # In fp16 the smallest samples would be subnormal, and their gradients would overflow.
        sample.mul_(max(scale, 3e-2) if torch.float16 in dtypes else scale)
    layout = torch.channels_last if isinstance(layer, nn.GroupNorm) else torch.preserve_format
    x = x.to(device, dtypes[0], memory_format=layout)
    leaves = {name: t.requires_grad_() for name, t in {"input": x, **tensors}.items()}

    twin = shallow_copy(layer, cls)
    for name in tensors:
        vars(twin).pop(name, None)
    absent = dict.fromkeys(parameters_of(layer))
    vars(twin).update(_kernels={}, _min_elements=0, _parameters=absent | tensors)
    vars(twin).update(settings)
    try:
        y = twin.forward(x)
        grads = torch.autograd.grad(y, list(leaves.values()), draw(y.shape).to(y))
    except Exception as error:
        raise Mismatch(f"on stand-in tensors it raised {type(error).__name__}: {error}") from error
    named = zip(leaves, grads, strict=True)
    return {"output": y.detach(), **{f"gradient for its {name}": grad for name, grad in named}}


def _input_shape(
    layer: nn.Module, shapes: dict[str, tuple[int, ...]], ndim: int
) -> tuple[int, ...]:
    if isinstance(layer, nn.GroupNorm):
        return len(_SCALES), layer.num_channels, 3, 4
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        row = layer.normalized_shape
    else:
        # A norm without a weight accepts any width, so each `ndim` tries another width.
        row = shapes.get("weight", (48 * ndim,))
    # A norm over a whole image has rows too large to try many of.
    middle = (2,) * (ndim - 2) if len(row) == 1 else ()
    return len(_SCALES), *middle, *row


def _assert_close(name: str, expected: Tensor, actual: Tensor, tolerance: float) -> None:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        raise Mismatch(f"its {name} has another shape or dtype than the kernel's")
    samples = len(_SCALES) if name.endswith(("output", "input")) else 1
    expected, actual = (t.float().reshape(samples, -1) for t in (expected, actual))
    error = (expected - actual).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    if not error.max() <= tolerance:
        raise Mismatch(f"its {name} differs from the kernel's by {error.max():.1e} of its size")
