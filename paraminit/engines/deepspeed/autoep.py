"""Show the MoE blocks that AutoEP has replaced, with their original names and shapes.

AutoEP copies a block's router, packs this rank's experts into `w1`, `w2` and `w3`, and drops the
block. That loses the tensors' names, and whether they were fused or transposed. So a twin of the
model is built from its config on the meta device, and AutoEP's own parser says what it takes from
each block of that twin. The live layer then shows the twin's modules, which are given the live
router and shared experts, and handles for the routed experts.
"""

import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paraminit._compat import torch_module, zero_layouts
from paraminit.base.boxes import box_at
from paraminit.base.views import View
from paraminit.engines.deepspeed.split import SplitTensor, shard_shape, unknown_layout
from paraminit.engines.interface import Cut, Table
from paraminit.introspection import is_instance
from paraminit.modules.classes import own_class
from paraminit.modules.holdings import join, registered, walk
from paraminit.modules.matcher import plain_name
from paraminit.modules.repeats import Named
from paraminit.weights.affine import Regions, ShardBox


class _Original(NamedTuple):
    """A block on the meta device, and AutoEP's `MoELayerSpec` of it."""

    block: nn.Module
    spec: Any


_originals: "weakref.WeakKeyDictionary[nn.Module, _Original]" = weakref.WeakKeyDictionary()


def with_original_blocks(layers: Sequence[Named]) -> Iterator[Table]:
    """Yield the tables that show each of AutoEP's `layers` as the block that it replaced."""
    for name, layer in layers:
        if layer not in _originals:
            _find_originals(name, layer)
        yield from _as_original(name, layer, *_originals[layer])


def _find_originals(name: str, layer: Any) -> None:
    """Cache the original block of every AutoEP layer in the transformers model around `layer`."""
    if (engine := zero_layouts.engine_around(layer)) is None:
        raise unknown_layout(name, "was replaced by the AutoEP of an engine that is gone")
    settings = zero_layouts.autoep_settings(engine)
    if settings.expert_tensor_parallel_size > 1:
        raise unknown_layout(name, "uses expert_tensor_parallel_size")
    for _, model in walk(engine):
        if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
            live = {plain_name(n): m for n, m in walk(model) if zero_layouts.is_autoep_layer(m)}
            if any(module is layer for module in live.values()):
                with torch.random.fork_rng(devices=[]), torch.device("meta"):
                    twin = own_class(model)(copy.deepcopy(model.config))
                specs = zero_layouts.find_blocks(twin, list(live), settings, layer.model_family)
                for path in specs:
                    _originals[live[path]] = _Original(twin.get_submodule(path), specs[path])
                break
    if layer not in _originals:
        raise unknown_layout(
            name,
            "was replaced by AutoEP, and no transformers config says what it was before",
        )


def _as_original(name: str, layer: Any, block: nn.Module, spec: Any) -> Iterator[Table]:
    """Yield the tables that give `layer` the structure of `block`, with live tensors or handles."""
    shared = {
        original: torch_module.children_of(layer)[live]
        for original, live in (
            (spec.shared_experts_name, "shared_experts"),
            (spec.shared_experts_gate_name, "shared_experts_gate"),
        )
        if original
    }
    in_shared = {
        id(holding.tensor) for child in shared.values() for holding in registered(walk(child))
    }
    live = {h.name: h.tensor for h in registered(walk(layer)) if id(h.tensor) not in in_shared}
    live.pop(zero_layouts.TOKEN_COUNTS, None)
    originals = {holding.name: holding.tensor for holding in registered(walk(block))}
    tensors = _routers(live, spec) | _experts(name, live, originals, spec, layer.ep_group)
    for key in live:
        raise unknown_layout(join(name, key), "has no place in the block that AutoEP replaced")

    for path, module in walk(block):
        if path.partition(".")[0] in shared:
            continue
        for table in torch_module.TENSOR_TABLES:
            entries = dict(vars(module)[table])
            for key in [key for key, tensor in entries.items() if tensor is not None]:
                if (shown := tensors.get(join(path, key))) is None:
                    raise unknown_layout(join(name, join(path, key)), "was dropped by AutoEP")
                entries[key] = shown
            yield Table(module if path else layer, table, entries)
    yield Table(layer, torch_module.CHILD_TABLE, torch_module.children_of(block) | shared)


def _routers(live: dict[str, Tensor], spec: Any) -> dict[str, Tensor]:
    """Pop the router's tensors from `live`, and return them under their original names."""
    owner = spec.e_score_correction_bias_path
    names = {
        "router.gate.weight": f"{spec.router_name}.weight",
        "router.gate.bias": f"{spec.router_name}.bias",
        f"router.{zero_layouts.SCORE_BIAS}": join(
            spec.router_name if owner is None else owner, zero_layouts.SCORE_BIAS
        ),
    }
    return {original: live.pop(key) for key, original in names.items() if key in live}


def _experts(
    name: str, live: dict[str, Tensor], originals: dict[str, Tensor], spec: Any, group: Any
) -> dict[str, Tensor]:
    """Pop the packed experts from `live`, and return a handle for each original expert tensor."""
    is_fused, is_listed = spec.expert_w3_name is None, spec.expert_storage == "module_list"
    w3_name = spec.expert_w1_name if is_fused else spec.expert_w3_name

    def original_name(key: str, expert: int) -> str:
        if not is_listed:
            return f"{spec.experts_name}.{key}"
        path = f"{spec.experts_name}.{expert}.{key}"
        return path if path in originals else f"{path}.weight"

    gate_up, down = (
        originals[original_name(key, 0)].shape for key in (spec.expert_w1_name, spec.expert_w2_name)
    )
    is_transposed = is_fused and not is_listed and zero_layouts.is_stored_transposed(gate_up, down)
    splits: dict[str, SplitTensor] = {}
    for packed_key, key in (
        ("w1", spec.expert_w1_name),
        ("w2", spec.expert_w2_name),
        ("w3", w3_name),
    ):
        packed = live.pop(f"experts.{packed_key}")
        _, rows, columns = shard_shape(packed)
        # In a fused tensor, the up projection's rows follow the gate's.
        first_row = rows if is_fused and packed_key == "w3" else 0
        whole_rows = 2 * rows if is_fused and packed_key != "w2" else rows
        corner, matrix = (first_row, 0), (whole_rows, columns)
        sizes, strides = (rows, columns), (columns, 1)
        if is_transposed:
            corner, matrix, sizes, strides = corner[::-1], matrix[::-1], sizes[::-1], strides[::-1]
        shape = matrix if is_listed else (spec.num_experts, *matrix)

        parts: dict[str, list[ShardBox]] = {
            original_name(key, n): [] for n in range(spec.num_experts)
        }
        for slot, expert in enumerate(zero_layouts.expert_numbers(packed)):
            offset = slot * rows * columns
            if is_listed:
                part = ShardBox(box_at(corner, sizes), View(sizes, strides, offset))
            else:
                view = View((1, *sizes), (rows * columns, *strides), offset)
                part = ShardBox(box_at((expert, *corner), view.shape), view)
            parts[original_name(key, expert)].append(part)
        for path, boxes in parts.items():
            if originals[path].shape != shape:
                raise unknown_layout(
                    join(name, path),
                    f"is {shape} under AutoEP, but {tuple(originals[path].shape)} by the config",
                )
            split = splits.setdefault(path, SplitTensor(torch.Size(shape), [], group, packed))
            if boxes:
                split.cuts.append(Cut(packed, Regions(shape, boxes)))
    return {path: split.handle() for path, split in splits.items()}
