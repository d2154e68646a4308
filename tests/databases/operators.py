"""The samples of torch's operator database, as cases: plain, in place and with `out=`."""

import functools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from tests.databases.comparison import difference, lazy_twin

DTYPES = (torch.float32, torch.bfloat16)
ENTRIES = {entry.full_name: entry for entry in op_db}
# Only their values are not compared: shapes, strides and the generator are.
UNDEFINED_VALUES = {
    **{name: "returns uninitialised memory" for name in ENTRIES if "empty" in name},
    **dict.fromkeys(
        ("linalg.lstsq", "linalg.lstsq.grad_oriented"),
        "with the default driver, gelsy, two plain calls give different bits",
    ),
}


def cases(name):
    """Pairs of a label and a function that gives the case's `difference`."""
    entry = ENTRIES[name]
    variants = {"plain": _plain}
    if entry.inplace_variant:
        variants["in place"] = _in_place
    if entry.supports_out:
        variants["out="] = _with_out
    for dtype in (dtype for dtype in DTYPES if entry.supports_dtype(dtype, "cpu")):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = list(entry.sample_inputs("cpu", dtype))
        for number, sample in enumerate(samples):
            for variant, run in variants.items():
                function = functools.partial(run, entry, sample)
                check = functools.partial(difference, function, name not in UNDEFINED_VALUES)
                yield f"{name}, {dtype}, sample {number}, {variant}", check


def _arguments(sample):
    return tree_map_only(torch.Tensor, lazy_twin, ((sample.input, *sample.args), sample.kwargs))


def _tensors(args):
    """An operator may write to any argument."""
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def _plain(entry, sample):
    args, kwargs = _arguments(sample)
    return entry.op(*args, **kwargs), _tensors(args)


def _in_place(entry, sample):
    args, kwargs = _arguments(sample)
    result = entry.inplace_variant(*args, **kwargs)
    return result is args[0], _tensors(args)


def _with_out(entry, sample):
    args, kwargs = _arguments(sample)
    first = entry.op(*args, **kwargs)
    out = tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), first)
    entry.op(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
    return out, _tensors(args)
