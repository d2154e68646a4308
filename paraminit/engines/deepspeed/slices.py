"""Find the parameters that tensor parallelism has cut, under AutoTP or in a model with `mpu=`.

Either way a parameter keeps its name and its place. AutoTP attaches an "affine map" to it, which
says what part of the whole tensor each rank holds (weights/affine.py). A model in Megatron's style
cuts its own parameters, and "marks" each with attributes such as `tensor_model_parallel` and
`partition_dim`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paraminit._compat import zero, zero_layouts
from paraminit._compat.torch_module import parameter_items
from paraminit.base.boxes import whole
from paraminit.base.views import View
from paraminit.engines.deepspeed.split import SplitTensor, shard_shape, unknown_layout
from paraminit.engines.interface import Cut
from paraminit.modules.holdings import join
from paraminit.modules.repeats import Named
from paraminit.weights import affine
from paraminit.weights.affine import Regions, ShardBox


def check_layers(modules: Sequence[Named]) -> None:
    """Raise for a layer or parameter whose shards cannot be mapped back to the whole tensor."""
    for prefix, module in modules:
        if kind := zero_layouts.unmapped_split(module):
            raise unknown_layout(prefix, f"is {kind}, which has no true map of its weights")
        for key, parameter in parameter_items(module):
            if zero_layouts.is_quantized(parameter):
                raise unknown_layout(join(prefix, key), "is encoded as a QuantizedParameter")


def of_autotp(modules: Sequence[Named]) -> dict[int, SplitTensor]:
    """Return a `SplitTensor` for each parameter that AutoTP has cut, by the parameter's id."""
    splits = {}
    for prefix, module in modules:
        for key, parameter in parameter_items(module):
            if parameter is None or id(parameter) in splits:
                continue
            if (group := zero_layouts.slicing_group(module, parameter)) is not None:
                regions = _mapped_regions(join(prefix, key), module, parameter, group)
                if regions.shape != shard_shape(parameter) or not _is_whole_everywhere(parameter):
                    splits[id(parameter)] = _split(parameter, regions, group)
    return splits


def _mapped_regions(
    name: str, module: nn.Module, parameter: Tensor, group: dist.ProcessGroup
) -> Regions:
    """Return the regions of the whole tensor that this rank holds, according to AutoTP's map."""
    if (mapped := zero_layouts.slice_map(parameter)) is None:
        raise unknown_layout(name, f"is in a {type(module).__name__}, and has no map of its slices")
    slice_map, shape = mapped
    regions, expected = (
        Regions.of_map(slice_map, group.rank(), shape),
        affine.shard_shape(slice_map, group.rank()),
    )
    if shard_shape(parameter).numel() != torch.Size(expected).numel():
        raise unknown_layout(
            name,
            f"has the shape {tuple(shard_shape(parameter))}, where AutoTP's map says {expected}",
            "Make this call outside GatherReplacedLayerParams, and resize before initialize().",
        )
    if any(part.scale != 1 for part in regions.parts):
        raise unknown_layout(name, "was rescaled by AutoTP, which rounds its values")
    return regions


def _is_whole_everywhere(parameter: Tensor) -> bool:
    """Return whether AutoTP's map gives every rank the whole tensor.

    This rank's shape does not show that. With fewer heads than ranks, one rank may hold all of a
    tensor, and the others none.
    """
    mapped = zero_layouts.slice_map(parameter)
    assert mapped is not None
    slice_map, _ = mapped
    logical = tuple(slice_map["logical_shape"])
    return all(affine.shard_shape(slice_map, rank) == logical for rank in slice_map["ranks"])


def marked_parameters(modules: Sequence[Named]) -> list[tuple[str, nn.Module, Tensor]]:
    """Return the parameters that have Megatron's marks, each with its name and module.

    This leaves out AutoTP's parameters, which have one such mark too, and experts, which are never
    cut.
    """
    return [
        (join(prefix, key), module, parameter)
        for prefix, module in modules
        for key, parameter in parameter_items(module)
        if parameter is not None and zero_layouts.is_marked_as_split(parameter)
        if zero_layouts.slicing_group(module, parameter) is None
        if not zero.is_local_expert(parameter)
    ]


def of_mpu(modules: Sequence[Named], engine: Any) -> dict[int, SplitTensor]:
    """Return a `SplitTensor` for each parameter that the model has cut itself, by its id."""
    if engine is None or (group := zero_layouts.tensor_parallel_group(engine)) is None:
        return {}
    return {
        id(parameter): _split(parameter, _marked_regions(name, parameter, group), group)
        for name, _, parameter in marked_parameters(modules)
    }


def _marked_regions(name: str, parameter: Tensor, group: dist.ProcessGroup) -> Regions:
    """Return the regions of the whole tensor that this rank holds, according to Megatron's marks.

    Megatron cuts a tensor into `stride` equal sections, and gives each rank an equal slice of each.
    """
    shape, (dim, stride) = shard_shape(parameter), zero_layouts.marked_cut(parameter)
    is_valid = type(dim) is int and 0 <= dim < len(shape) and type(stride) is int and stride > 0
    if not is_valid or shape[dim] % stride:
        raise unknown_layout(
            name,
            f"is marked as model-parallel with partition_dim={dim} and partition_stride={stride}",
            "Set partition_dim to the dimension that is cut, and partition_stride to the number "
            "of equal blocks along it.",
        )
    width, before, after = shape[dim] // stride, whole(shape[:dim]), whole(shape[dim + 1 :])

    def block(number: int) -> tuple[slice, ...]:
        return (*before, slice(number * width, (number + 1) * width), *after)

    parts = [
        ShardBox(block(n * group.size() + group.rank()), View.contiguous(shape).box(block(n)))
        for n in range(stride)
    ]
    whole_shape = (*shape[:dim], shape[dim] * group.size(), *shape[dim + 1 :])
    return Regions(whole_shape, parts if shape.numel() else [])


def _split(parameter: Tensor, regions: Regions, group: dist.ProcessGroup) -> SplitTensor:
    return SplitTensor(torch.Size(regions.shape), [Cut(parameter, regions)], group, parameter)
