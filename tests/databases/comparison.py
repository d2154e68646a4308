"""Run one function plainly and in a block, and say how the two differ."""

import contextlib
import warnings

import torch
from torch.utils._pytree import tree_leaves

from paraminit import tape
from paraminit._compat import torch_ops

SEED = 3


class RaisesPlainly(Exception):
    """The case is no program that a user could have."""


def lazy_twin(tensor):
    """In a block: a placeholder with the values, strides, offset and storage of `tensor`."""
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.is_cpu:
        return tensor.clone()
    with torch_ops.plain_torch():
        storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    flat = torch.empty(storage.shape, dtype=tensor.dtype).copy_(storage)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def difference(function, values=True):
    """None if the leaves that `function()` returns, and the generator, are the same both ways."""
    try:
        expected, state = _run(function, contextlib.nullcontext())
    except Exception as error:
        raise RaisesPlainly from error
    try:
        actual, lazy_state = _run(function, tape.record())
        if len(actual) != len(expected):
            return f"{len(actual)} results, not {len(expected)}"
        if not torch.equal(state, lazy_state):
            return "the generator stands elsewhere"
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            if found := _compare(*pair, values):
                return f"result {number} has {found}"
    except Exception as error:
        return f"raised {type(error).__name__}: {str(error)[:200]}"
    return None


def _run(function, block):
    torch.default_generator.manual_seed(SEED)
    with warnings.catch_warnings(), block:
        warnings.simplefilter("ignore")
        leaves = tree_leaves(function())
    return leaves, torch.get_rng_state()


def _compare(actual, expected, values):
    if not isinstance(expected, torch.Tensor):
        return None if repr(actual) == repr(expected) else f"{actual!r}, not {expected!r}"
    if (found := _form(actual)) != (wanted := _form(expected)):
        return f"{found}, not {wanted}"
    actual = tape.settle(actual, "the test")
    return None if not values or torch.equal(_bits(actual), _bits(expected)) else "other values"


def _form(tensor):
    with torch_ops.no_torch_function():
        has_strides = tensor.layout == torch.strided and tensor.numel()
        strides = tensor.stride() if has_strides else None
        return tuple(tensor.shape), strides, tensor.dtype, tensor.layout, tensor.requires_grad


def _bits(tensor):
    """Down to the sign of zero. NaNs need only be in the same places."""
    if tensor.is_meta:
        return torch.zeros(())
    tensor = tensor.detach().int_repr() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        tensor = tensor.double()
        return tensor.masked_fill(tensor.isnan(), torch.nan).view(torch.int64)
    return tensor
