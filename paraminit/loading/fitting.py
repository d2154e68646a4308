"""Use the model to decide what a DeepSpeed save leaves open.

Under `mpu=` the files do not say how the ranks' shards join, but Megatron's marks on the model's
parameters do. A pipeline's tied layer is saved under its layer numbers or as `tied_modules.KEY`,
and the model may have either name.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from paraminit import engines
from paraminit._compat import zero_splits
from paraminit.base.source import Source
from paraminit.loading.entries import find_entries
from paraminit.weights import Checkpoint
from paraminit.weights.zero.joining import Unjoined
from paraminit.weights.zero.layers import TIED, layer_of


def fitted(checkpoint: Checkpoint, model: nn.Module) -> Checkpoint:
    """Return the checkpoint with its shards joined and its tied layers named as in `model`.

    A checkpoint that needs neither is returned as it is. Call this inside `Unmodified.shown()`.
    """
    tensors = _with_keys(checkpoint.tensors, model)
    numbered = {name: key for name, key in checkpoint.tied.items() if key.startswith(TIED)}
    if not (numbered or any(isinstance(source, Unjoined) for source in tensors.values())):
        is_same = tensors is checkpoint.tensors
        return checkpoint if is_same else dataclasses.replace(checkpoint, tensors=tensors)
    entries, tensors = find_entries(model), dict(tensors)
    numbered = {name: key for name, key in numbered.items() if name in entries}
    tensors |= {name: tensors[key] for name, key in numbered.items()}
    for key in {*numbered.values()} - entries.keys():
        del tensors[key]
    for name in [name for name in tensors if name in entries]:
        tensors[name] = joined_for(entries[name].holdings[0].tensor, tensors[name])
    return dataclasses.replace(checkpoint, tensors=tensors)


def joined_for(tensor: Tensor, value: Any) -> Any:
    """Join an `Unjoined` value as the marks of the unmodified model's `tensor` say.

    Any other value is returned as it is.
    """
    if not isinstance(value, Unjoined):
        return value
    cuts = engines.cuts_of(tensor)
    return value.joined(engines.whole_shape(tensor), cuts[0].tensor if cuts else tensor)


def _with_keys(tensors: dict[str, Source], model: nn.Module) -> dict[str, Source]:
    """Rename tied layers from their numbers to `tied_modules.KEY`, as the pipeline `model` does.

    If several numbers have the same KEY, a stage prefers the copy of one of its own layers.
    """
    if not (tied := zero_splits.tied_layers(model)):
        return tensors
    own_layers, modules = zero_splits.own_layers(model), {f"{n}.": key for n, key in tied.items()}
    renamed = {name: source for name, source in tensors.items() if layer_of(name) not in modules}
    for number in sorted(tied, key=lambda number: number not in own_layers):
        layer = f"{number}."
        for name in (name for name in tensors if name.startswith(layer)):
            renamed.setdefault(modules[layer] + name.removeprefix(layer), tensors[name])
    return renamed
