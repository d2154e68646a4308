"""The samples of torch's module database, as cases: the constructor, and then a dry run."""

import copy
import functools
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

from tests.databases.comparison import difference, lazy_twin
from tests.databases.operators import DTYPES

ENTRIES = {f"module {entry.name}": entry for entry in module_db}


def cases(name):
    entry = ENTRIES[name]
    for dtype in DTYPES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            samples = entry.module_inputs_func(entry, "cpu", dtype, False, True)
        for number, sample in enumerate(samples):
            for variant, run in {"built": _built, "run": _run}.items():
                function = functools.partial(run, entry, sample, dtype)
                label = f"{name}, {dtype}, sample {number}, {variant}"
                yield label, functools.partial(difference, function)


def _call(function, inputs):
    args, kwargs = tree_map_only(torch.nn.Module, copy.deepcopy, (inputs.args, inputs.kwargs))
    args, kwargs = tree_map_only(torch.Tensor, lambda t: lazy_twin(t.data), (args, kwargs))
    return function(*args, **kwargs)


def _state(module):
    tensors = (*module.parameters(), *module.buffers())
    return [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]


def _built(entry, sample, dtype):
    return _state(_call(entry.module_cls, sample.constructor_input).to(dtype))


def _run(entry, sample, dtype):
    module = _call(entry.module_cls, sample.constructor_input).to(dtype)
    with_graph = _call(module, sample.forward_input)
    with torch.no_grad():
        return with_graph, _call(module.eval(), sample.forward_input), _state(module)
