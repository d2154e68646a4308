"""Read the files of a `PipelineModule`: one for each layer, named by its number in the pipeline.

A layer that is a function has no file, so a gap in the numbers does not prove that a file is
missing. But the stages list their buffers by name, and a partitioned optimizer lists the trained
parameters. Each layer that is named there must have a file.

A `TiedLayerSpec` is saved once for each layer number that uses it, while the model calls it
`tied_modules.KEY`. Only a partitioned optimizer records that name. So the files of a tied layer are
found by comparing their values with the optimizer's masters.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch

from paraminit.base.source import Source
from paraminit.weights.safe_unpickle import SavedTensor
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import ShardKey, is_rounded_copy

TIED = "tied_modules."


def layer_of(name: str) -> str:
    """Return the prefix of the layer that has the tensor `name`: `3.` or `tied_modules.KEY.`."""
    return ".".join(name.split(".")[: 2 if name.startswith(TIED) else 1]) + "."


def param_shapes(folder: Folder, model_rank: int) -> list[dict[str, torch.Size]]:
    """Return the shapes of each optimizer group's parameters, in the order of its flat tensor.

    A pipeline in bfloat16 at stage 0 does not save this table. It is then rebuilt from the
    fragments that each rank lists.
    """
    if (stated := folder.model(model_rank).get("param_shapes")) or not folder.has_optimizer_files:
        return stated or []
    groups: dict[int, Counter[str]] = defaultdict(Counter)
    for data_rank in range(folder.degrees.data):
        optimizer = folder.load(FileKind.OPTIMIZER, data_rank, model_rank)["optimizer_state_dict"]
        for group, fragments in enumerate(optimizer["param_slice_mappings"]):
            groups[group].update({n: part.attributes()["numel"] for n, part in fragments.items()})
    rank = model_rank % folder.degrees.tensor
    return [
        {name: _shape_of(folder, name, numel, rank) for name, numel in sizes.items()}
        for sizes in groups.values()
    ]


def _shape_of(folder: Folder, name: str, numel: int, rank: int) -> torch.Size:
    """Return the shape that a layer's file has for the parameter `name` of `numel` elements."""
    layer = layer_of(name)
    key = name.removeprefix(layer)
    if not layer.startswith(TIED):
        return torch.Size(folder.load(FileKind.LAYER, int(layer[:-1]), rank)[key].view.shape)
    layers = (
        folder.load(FileKind.LAYER, *at) for at in folder.files[FileKind.LAYER] if at[1] == rank
    )
    shapes = {
        state[key].view.shape for state in layers if key in state and state[key].view.numel == numel
    }
    if len(shapes) != 1:
        raise folder.load_error(f"no layer's file shows the shape of {name}. One may be missing.")
    return torch.Size(shapes.pop())


class Layers:
    """The tensors in a pipeline's layer files.

    The files do not say which stage wrote them, so each `ShardKey` has `stage=0` at first.

    Attributes:
        files: For each tensor, the name of its file.
        tied: For each numbered name that `name_tied` replaced, its name in the tied module.
    """

    def __init__(self, folder: Folder) -> None:
        if folder.files[FileKind.EXPERT]:
            raise folder.load_error(
                "only some of its pipeline's stages have MoE layers, so it is in two formats. Load "
                "it with DeepSpeed, and save the whole model."
            )
        self._folder = folder
        self._groups = [param_shapes(folder, rank) for rank in range(folder.degrees.model)]
        self.tensors: dict[ShardKey, Source] = {}
        self.files: dict[ShardKey, list[str]] = {}
        self.tied: dict[str, str] = {}
        numbers = sorted({number for number, _ in folder.files[FileKind.LAYER]})
        expected = [(number, rank) for number in numbers for rank in range(folder.degrees.tensor)]
        folder.check_no_others(FileKind.LAYER, {*expected})
        for number, rank in expected:
            for name, value in folder.load(FileKind.LAYER, number, rank).items():
                if isinstance(value, SavedTensor):
                    self.tensors[key := ShardKey(f"{number}.{name}", 0, rank)] = value.source()
                    self.files[key] = [folder.file(FileKind.LAYER, number, rank).path.name]
        for layer in {layer_of(name) for name in self._named_by_stages()}:
            if not layer.startswith(TIED):
                folder.file(FileKind.LAYER, int(layer[:-1]), 0)

    def name_tied(self, masters: Mapping[ShardKey, Source]) -> None:
        """Rename each layer whose values match a tied module's `masters` to that module's name."""
        numbered = {layer_of(name) for name in self._trained()}
        modules: dict[tuple[str, int], dict[str, Source]] = {}
        for key, master in masters.items():
            if key.name.startswith(TIED) and key.rank == 0:
                module = layer_of(key.name)
                modules.setdefault((module, key.stage), {})[key.name.removeprefix(module)] = master
        if not modules:
            return
        for layer in dict.fromkeys(layer_of(key.name) for key in self.tensors):
            for (module, stage), of_module in modules.items():
                if layer not in numbered and self._has_values_of(layer, of_module):
                    self._rename(layer, module, stage)
                    break
        # Any other layer outside the optimizer is frozen, unless a tied module lacks its file.
        for (module, _), of_module in modules.items():
            if not any(name.startswith(module) for name in self.tied.values()):
                self._check_no_lookalike(of_module, numbered)

    def may_lack_files(self) -> bool:
        """Return whether a layer's file may be missing, judging by the optimizers of stage 0.

        Those optimizers record no names, so only the sizes and the number of tensors are compared.
        """
        folder, sizes, listed = self._folder, Counter[int](), 0
        if all(self._groups):
            return False
        for rank in range(folder.degrees.model):
            optimizer = folder.model(rank).get("optimizer") or {}
            optimizer = optimizer.get("optimizer_state_dict", optimizer)
            listed += sum(len(group["params"]) for group in optimizer.get("param_groups", ()))
            for state in optimizer.get("state", {}).values():
                tensors = (value for value in state.values() if isinstance(value, SavedTensor))
                sizes[max((value.view.numel for value in tensors), default=0)] += 1
        buffers = set(self._named_by_stages())
        saved_sizes = Counter(
            s.shape.numel() for k, s in self.tensors.items() if k.name not in buffers
        )
        is_flat = "fp32_groups_flat" in (folder.first.get("optimizer") or {})
        if is_flat:
            return sum(sizes.elements()) != sum(saved_sizes.elements())
        # An optimizer may list frozen parameters too, for which it has no state.
        return not sizes or bool(sizes - saved_sizes) or listed > saved_sizes.total()

    def notes(self) -> list[str]:
        """Return a note for the report if some layer numbers have no file."""
        numbers = {number for number, _ in self._folder.files[FileKind.LAYER]}
        if not (gaps := sorted(set(range(max(numbers, default=0))) - numbers)):
            return []
        return [
            f"The pipeline's layers {gaps} have no file. That is right for a function, but a "
            "frozen layer needs one."
        ]

    def _has_values_of(self, layer: str, masters: dict[str, Source]) -> bool:
        """Return whether `layer` has a rounded copy of each of a tied module's `masters`."""
        copies = {name: self.tensors.get(ShardKey(layer + name, 0, 0)) for name in masters}
        return all(copy and is_rounded_copy(copy, masters[name]) for name, copy in copies.items())

    def _check_no_lookalike(self, masters: dict[str, Source], numbered: set[str]) -> None:
        """Raise if a layer outside the optimizer looks like a tied module that matched no file.

        Such a layer has the module's tensor name and shape but other values, so it is of another
        save.
        """
        name, master = next(iter(masters.items()))
        for key, tensor in self.tensors.items():
            layer = layer_of(key.name)
            if layer not in numbered and key.name == layer + name and tensor.shape == master.shape:
                raise self._folder.load_error(
                    f"the tied layer in {self.files[key][0]} is not what the optimizer's files "
                    "have for it, so these files are from different saves. Copy them again."
                )

    def _rename(self, layer: str, module: str, stage: int) -> None:
        for key in [key for key in self.tensors if key.name.startswith(layer)]:
            new = ShardKey(module + key.name.removeprefix(layer), stage, key.rank)
            self.tensors[new], self.files[new] = self.tensors.pop(key), self.files.pop(key)
            self.tied[key.name] = new.name

    def _trained(self) -> Iterable[str]:
        """Return the names of the parameters that the partitioned optimizers list."""
        return (name for groups in self._groups for shapes in groups for name in shapes)

    def _named_by_stages(self) -> Iterable[str]:
        """Yield the names that the stages list: trained parameters, and buffers."""
        yield from self._trained()
        for rank in range(self._folder.degrees.model):
            yield from self._folder.model(rank)["buffer_names"]
