"""Read the experts of `deepspeed.moe.layer.MoE` and of AutoEP, and find which ranks held them.

Below stage 3, each expert has a file of its own, under its number in the whole layer. The optimizer
knows only the experts of its own rank. A `MoE` layer numbers those from zero on every rank, and
AutoEP stacks them into three tensors, `w1`, `w2` and `w3`.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.weights.chunks import Chunked, OpenChunk
from paraminit.weights.safe_unpickle import SavedTensor
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import ShardKey

_OF_MOE = re.compile(r"(.*\bdeepspeed_moe\.)experts\.deepspeed_experts\.(\d+)\.(.+)")
_GROUP = re.compile(r"ep_size_(\d+)")
_GATE = "deepspeed_moe.gate.wg.weight"


class Experts:
    """The experts of one save. The object is false if the save has no experts.

    Attributes:
        autoep: The save's description of each AutoEP layer.
        maps: The affine map of each of AutoEP's stacked tensors, over the expert-parallel ranks.
        files: The file names of each tensor that `stored` returned. A stack has one for each row.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, first = folder, folder.first
        self.autoep: list[dict[str, Any]] = (
            first.get("ds_autoep_layers") or first.get("autoep_layers") or []
        )
        self.maps = {
            name: affine_map
            for layer in self.autoep
            for name, affine_map in layer["affine_maps"]["params"].items()
        }
        self.files: dict[ShardKey, list[str]] = {}
        self._expected: set[tuple[int, ...]] = set()
        # Look for a gate, since a script may put a "num_experts" of its own in the client state.
        self._has_moe = any(name.endswith(_GATE) for name in first.get("module") or ())
        self._counts: dict[str, int] = {}
        if not (self or folder.files[FileKind.EXPERT]):
            return
        for model_rank in range(folder.degrees.model):
            for name, gate in (folder.model(model_rank)["module"] or {}).items():
                if name.endswith(_GATE):
                    self._counts[name.removesuffix("gate.wg.weight")] = gate.view.shape[0]
        self._has_moe = bool(self._counts)
        if self._has_moe and (folder.degrees.tensor > 1 or self.autoep):
            raise folder.load_error(
                "it has MoE layers beside tensor parallelism or AutoEP, and does not say which "
                "ranks held which of their experts. Load it with DeepSpeed, and save the model."
            )

    def __bool__(self) -> bool:
        return bool(self.autoep) or self._has_moe

    def has(self, name: str) -> bool:
        """Return whether `name` is a tensor of an expert, or AutoEP's stack of such tensors."""
        return name in self.maps or (self._has_moe and bool(_OF_MOE.fullmatch(name)))

    def is_made_by_autoep(self, name: str) -> bool:
        paths = (f"{layer['module_path']}.".lstrip(".") for layer in self.autoep)
        return any(name.startswith((f"{path}router.", f"{path}experts.")) for path in paths)

    def key(self, stage: int, rank: int, ranks: int, name: str) -> ShardKey:
        """Return the key of the tensor that expert-parallel `rank` out of `ranks` calls `name`.

        The local number of a `MoE` expert is replaced with its number in the whole layer.
        """
        if name in self.maps:
            return ShardKey(name, stage, rank)
        if not (match := _OF_MOE.fullmatch(name)):
            raise self._folder.load_error(f"{name} is in one optimizer group with experts.")
        number = rank * self._counts[match[1]] // ranks + int(match[2])
        return ShardKey(f"{match[1]}experts.deepspeed_experts.{number}.{match[3]}", stage, 0)

    def degree_at_stage_0(self) -> int:
        """Return the number of expert-parallel ranks, each of which saved its own optimizer."""
        saved = self._folder.first["optimizer"]
        names = (
            group.get("name") for group in saved.get("optimizer_state_dict", saved)["param_groups"]
        )
        stated = {int(match[1]) for name in names if (match := _GROUP.fullmatch(str(name)))}
        stated |= {layer["ep_size"] for layer in self.autoep}
        files = self._folder.files[FileKind.EXPERT_OPTIMIZER]
        return max(stated or {1 + rank for rank, _ in files}, default=1)

    def is_held_by(self, key: ShardKey, rank: int, ranks: int) -> bool:
        """Return whether expert-parallel `rank` out of `ranks` held the tensor `key`."""
        if match := _OF_MOE.fullmatch(key.name):
            return int(match[2]) * ranks // self._counts[match[1]] == rank
        return key.rank == rank

    def comes_after(self, name: str) -> str:
        """Return the prefix of the router, whose tensors precede the expert `name` in the model."""
        if match := _OF_MOE.fullmatch(name):
            return f"{match[1]}gate."
        return name.rpartition("experts.")[0] + "router."

    def holders(self, stage: int, copies: int) -> list[tuple[tuple[int, int], ...]]:
        """Return, for each expert-parallel rank, the `copies` ranks that hold its experts.

        Each holder is a (data-parallel rank, model-parallel rank), as in its optimizer file's name.
        """
        _, tensor, data = self._folder.degrees
        ranks = [*itertools.product(range(data), range(stage * tensor, (stage + 1) * tensor))]
        degree = len(ranks) // copies
        if (self._folder.first.get("ds_config") or {}).get("use_data_before_expert_parallelism"):
            return [tuple(ranks[at * copies : (at + 1) * copies]) for at in range(degree)]
        return [tuple(ranks[at::degree]) for at in range(degree)]

    def stored(self) -> dict[ShardKey, Source]:
        """Return the tensors in the experts' own files. Stage 3 has no such files."""
        tensors: dict[ShardKey, Source] = {}
        if not self._folder.is_stage_3:
            if self._has_moe:
                for stage in range(self._folder.degrees.stages):
                    tensors.update(self._of_moe(stage))
            for layer in self.autoep:
                for placement in layer["expert_placement"]["ranks"]:
                    tensors.update(self._of_autoep(layer, placement["rank"], placement["experts"]))
        self._folder.check_no_others(FileKind.EXPERT, self._expected)
        return tensors

    def _of_moe(self, stage: int) -> Iterator[tuple[ShardKey, Source]]:
        """Yield the experts' tensors of each `MoE` layer in a pipeline stage."""
        gates = [name for name in self._folder.model(stage)["module"] or () if name.endswith(_GATE)]
        if len(gates) != len(self._folder.model(stage).get("num_experts") or ()):
            raise self._folder.load_error(
                "its MoE layers do not each have one gate, so nothing says which files are whose. "
                "A layer has two names, or frozen parameters were left out."
            )
        for layer, gate in enumerate(gates):
            prefix = gate.removesuffix("gate.wg.weight")
            for expert in range(self._counts[prefix]):
                file_name, state = self._load(layer, expert, stage)
                for name, value in state.items():
                    name = name.removeprefix(".")  # where the layer is the whole model
                    if not name.startswith(f"{prefix}experts.deepspeed_experts.{expert}."):
                        raise self._folder.foreign(file_name, f"it holds {name}")
                    if isinstance(value, SavedTensor):
                        self.files[key := ShardKey(name, stage, 0)] = [file_name]
                        yield key, value.source()

    def _of_autoep(
        self, layer: dict[str, Any], rank: int, experts: list[int]
    ) -> Iterator[tuple[ShardKey, Source]]:
        """Yield the stacked tensors that `rank` held of an AutoEP layer, one row from each file."""
        folder, model_rank = self._folder, rank % self._folder.degrees.tensor
        files = [self._load(layer["moe_layer_id"], expert, model_rank) for expert in experts]
        for name, affine_map in layer["affine_maps"]["params"].items():
            _, *shape = affine_map["logical_shape"]
            pieces = []
            for row, (expert, (file_name, state)) in enumerate(zip(experts, files, strict=True)):
                value = state.get(f"{name}.{expert}")
                if not isinstance(value, SavedTensor) or list(value.view.shape) != shape:
                    raise folder.foreign(file_name, f"it has no {name}.{expert} of shape {shape}")
                view = View((1, *shape), (0, *value.view.strides), value.view.offset)
                box = (slice(row, row + 1), *whole(shape))
                pieces.append(OpenChunk(box, value._replace(view=view).source()))
            self.files[key := ShardKey(name, 0, rank)] = [file_name for file_name, _ in files]
            size = torch.Size([len(experts), *shape])
            yield key, Chunked(folder.path, name, size, pieces[0].source.dtype, pieces)

    def _load(self, *numbers: int) -> tuple[str, dict[str, Any]]:
        """Return the name and contents of an expert's file, and mark the file as expected."""
        self._expected.add(numbers)
        name = self._folder.file(FileKind.EXPERT, *numbers).path.name
        return name, self._folder.load(FileKind.EXPERT, *numbers)
