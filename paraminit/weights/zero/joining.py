"""Join the shards that the ranks held into whole tensors, under the unmodified model's names.

AutoTP and AutoEP save an affine map for each parameter, which says where each shard belongs. A
script that passes `mpu=` has split its model itself, and nothing in the files says how. Such a
tensor stays `Unjoined` until a model supplies Megatron's marks: the attributes
`tensor_model_parallel`, `partition_dim` and `partition_stride` of its parameter.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import torch_ops, zero_layouts
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.weights import affine
from paraminit.weights.affine import Regions
from paraminit.weights.checkpoint import load_error
from paraminit.weights.compared import Compared, Unreadable
from paraminit.weights.splits import Split, held_boxes
from paraminit.weights.zero.autoep import AutoEpNames
from paraminit.weights.zero.experts import Experts
from paraminit.weights.zero.folder import Folder
from paraminit.weights.zero.layers import TIED
from paraminit.weights.zero.shards import ShardKey, Window, first_values, from_regions

# The relative difference that replicas may have. They take the same optimizer steps on each stage
# or rank, but at other positions in a vectorized loop, so they may round differently.
_ROUNDING = 1e-3


class Unjoined(Unreadable):
    """The tensors that the tensor-parallel ranks saved under one name: shards, or replicas."""

    def __init__(self, folder: Path, name: str, shards: Sequence[Source]) -> None:
        self._folder, self._name, self.shards = folder, name, shards
        super().__init__(str(self._refuse("only a model can say how they join")))
        self.dtype = shards[0].dtype

    def joined(self, shape: torch.Size, parameter: torch.Tensor) -> Source:
        """Return the whole tensor of `shape`, joined as Megatron's marks on `parameter` say.

        If the parameter has no marks, the ranks' tensors are replicas, and must be equal.
        """
        first, ranks = self.shards[0], len(self.shards)
        if not zero_layouts.is_marked_as_split(parameter):
            if any(shard.shape != shape for shard in self.shards):
                raise self._refuse(f"the model's {tuple(shape)} has no marks")
            complaint = self._refuse("they differ, though the model's has no marks")
            return Compared(list(self.shards), first.dtype, str(complaint))
        dim, stride = zero_layouts.marked_cut(parameter)
        if dim not in range(len(shape)) or not stride:
            raise self._refuse("the model's lacks partition_dim or partition_stride")
        expected = list(shape)
        expected[dim] //= ranks
        if shape[dim] % (ranks * stride) or any(list(s.shape) != expected for s in self.shards):
            raise self._refuse(f"along partition_dim={dim} they do not make {tuple(shape)}")
        shards, local = [], View.contiguous(expected)
        for rank, shard in enumerate(self.shards):
            boxes = held_boxes(shape, expected, [Split(dim, stride, ranks, rank)])
            parts = [affine.ShardBox(box, local.box(within)) for box, within in boxes]
            shards.append((Regions(tuple(shape), parts), shard))
        return from_regions(self._folder, self._name, shards)

    def _refuse(self, cause: str) -> Exception:
        return load_error(
            self._folder,
            f"{len(self.shards)} tensor-parallel ranks each saved {self._name} in the shape "
            f"{tuple(self.shards[0].shape)}, and {cause}. Give `paraminit convert --model` the "
            "whole model, with tensor_model_parallel, partition_dim and partition_stride on each "
            "split parameter.",
        )


class Joiner:
    """Joins shards into whole tensors. It serves for weights, masters and optimizer moments."""

    def __init__(self, folder: Folder, experts: Experts) -> None:
        self._folder, self._experts = folder, experts
        self.unmodified = AutoEpNames(folder, experts.autoep)
        info = folder.first.get("universal_checkpoint_info") or {}
        self._maps = info.get("affine_map", {}).get("params", {})
        self._unsupported = info.get("autotp_unsupported_parameter_patterns", {})
        self._buffers = set(folder.first["buffer_names"])

    def join(self, shards: Mapping[ShardKey, Source]) -> dict[str, Source]:
        """Return a source for each whole tensor, by its name in the unmodified model."""
        by_name: dict[str, dict[int, dict[int, Source]]] = defaultdict(lambda: defaultdict(dict))
        for key, shard in shards.items():
            by_name[key.name][key.stage][key.rank] = shard
        wholes = {name: self._of_stages(name, stages) for name, stages in by_name.items()}
        return self.unmodified.tensors(wholes)

    def check_copies(self, shards: Mapping[ShardKey, Source]) -> None:
        """Raise if AutoTP's ranks have replicas of a box, and these diverged during training.

        DeepSpeed's `ds_to_universal` refuses that too. A few values are compared, up to rounding.
        """
        firsts: dict[tuple[str, int, str], tuple[int, Source]] = {}
        for key, shard in shards.items():
            affine_map = self._maps.get(_pattern(key.name))
            if not affine_map or self._experts.has(key.name):
                continue
            if shard.shape.numel() != math.prod(affine.shard_shape(affine_map, key.rank)):
                continue  # `join` refuses it
            for part in Regions.of_map(affine_map, key.rank).parts:
                replica = Window(shard, part.view)
                rank, first = firsts.setdefault((*key[:2], repr(part.box)), (key.rank, replica))
                if first is not replica and not _are_close(first, replica):
                    raise self._folder.load_error(
                        f"tensor-parallel ranks {rank} and {key.rank} have different values for "
                        f"{key.name}, so the whole model has none. To keep the first rank's, "
                        "resume with load_checkpoint on the layout that saved it, and call "
                        "paraminit.save."
                    )

    def is_second_name(self, name: str) -> bool:
        """Return whether AutoTP has no map for `name`, as for a tied parameter's later names."""
        is_known = {_pattern(name)} & (self._maps.keys() | self._unsupported.keys())
        is_of_autotp = self._maps and self._folder.degrees.tensor > 1
        return bool(is_of_autotp) and not (
            is_known or name in self._buffers or self._experts.has(name)
        )

    def _of_stages(self, name: str, stages: dict[int, dict[int, Source]]) -> Source:
        """Join a tensor from its shards by stage and rank. Only a tied one is on several stages."""
        (stage, first), *others = stages.items()
        if others and not name.startswith(TIED):
            raise self._folder.load_error(
                f"several pipeline stages saved a tensor called {name}, and nothing says where "
                "each belongs in the whole model. Load it with the code that saved it."
            )
        if any(not _are_close(first[0], other[0]) for _, other in others):
            return self._unreadable(
                f"the stages have different values for {name}, so the whole model has none. "
                "DeepSpeed keeps equal only those that a TiedLayerSpec has in tied_weight_attr."
            )
        return self._of_ranks(name, stage, first)

    def _of_ranks(self, name: str, stage: int, shards: dict[int, Source]) -> Source:
        """Join a tensor from the shards of one pipeline stage, given by rank."""
        folder, ranks = self._folder, self._folder.degrees.tensor
        if name in self._experts.maps:
            return self._by_map(name, self._experts.maps[name], shards)
        if ranks == 1:
            return shards[0]
        if affine_map := self._maps.get(_pattern(name)):
            return self._by_map(name, affine_map, shards)
        if lacking := set(range(ranks)) - shards.keys():
            rank = f"tensor-parallel rank {min(lacking)} of stage {stage}"
            return self._unreadable(f"{rank} has no {name}, so its files are from another save.")
        if reason := self._unsupported.get(_pattern(name)):
            return self._unreadable(f"DeepSpeed cannot say how {name} is split: {reason}")
        in_order = [shards[rank] for rank in range(ranks)]
        if self._maps and name in self._buffers and len({shard.shape for shard in in_order}) == 1:
            cause = f"its tensor-parallel ranks have different values for the buffer {name}."
            return Compared(in_order, in_order[0].dtype, str(folder.load_error(cause)))
        return Unjoined(folder.path, name, in_order)

    def _by_map(
        self, name: str, affine_map: Mapping[str, Any], shards: dict[int, Source]
    ) -> Source:
        """Join shards as their affine map says.

        An empty shard may be absent: an optimizer leaves it out, as with fewer heads than ranks.
        """
        placed, dims = [], len(next(iter(shards.values())).shape)
        for rank in sorted(map(int, affine_map["ranks"])):
            expected = _with_dims(affine.shard_shape(affine_map, rank), dims)
            actual = tuple(shards[rank].shape) if rank in shards else None
            if not expected.numel():
                continue
            if actual != expected:
                raise self._folder.load_error(
                    f"its map gives rank {rank} a shard of {name} in the shape {tuple(expected)}, "
                    f"and its files have {actual}. They are from different saves, or the layer is "
                    "a Conv1D, which AutoTP does not cut as its map says."
                )
            shape = _with_dims(affine_map["logical_shape"], dims)
            placed.append((Regions.of_map(affine_map, rank, shape), shards[rank]))
        if any(part.scale != 1 for regions, _ in placed for part in regions.parts):
            return self._unreadable(f"AutoTP has scaled {name}, which cannot be undone exactly.")
        return from_regions(self._folder.path, name, placed)

    def _unreadable(self, cause: str) -> Source:
        return Unreadable(str(self._folder.load_error(cause)))


def _pattern(name: str) -> str:
    """Return the key under which AutoTP lists the parameter `name`."""
    return f"^{re.escape(name)}$"


def _with_dims(shape: Sequence[int], dims: int) -> torch.Size:
    """Merge the leading dimensions of `shape` until `dims` dimensions are left.

    A map may divide a tensor's rows, such as into (3, heads) for a fused projection.
    """
    extra = len(shape) - dims
    return torch.Size([math.prod(shape[: extra + 1]), *shape[extra + 1 :]] if extra > 0 else shape)


def _are_close(first: Source, second: Source) -> bool:
    """Return whether two tensors have one shape, and equal first values up to rounding."""
    if first.shape != second.shape:
        return False
    with torch_ops.plain_torch():
        one, other = first_values(first).double(), first_values(second).double()
        return not bool((one - other).norm() > _ROUNDING * one.norm())
