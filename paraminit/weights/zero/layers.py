"""The files of a `PipelineModule`: one for each layer, named by its number in the whole pipeline.

A layer that is a function has no file, so a gap in the numbers shows nothing. But the stages name
their buffers, and a partitioned optimizer names the trained parameters. Each of those needs a file.

A `TiedLayerSpec` is saved once for each number that uses it, while the model calls it
`tied_modules.KEY`. Only a partitioned optimizer has that name, and its values show the files.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch

from paraminit.base.source import Source
from paraminit.weights.safe_unpickle import Stored
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import ShardKey, is_rounded_copy

TIED = "tied_modules."


def layer_of(name: str) -> str:
    """The prefix of a pipeline's layer: its number, or the key of a tied one."""
    return ".".join(name.split(".")[: 2 if name.startswith(TIED) else 1]) + "."


def param_shapes(folder: Folder, model_rank: int) -> list[dict[str, torch.Size]]:
    """For each group of a partitioned optimizer, its parameters in the order of the flat tensor.

    A pipeline in bfloat16 at stage 0 does not save this, but each rank lists its own fragments.
    """
    if (stated := folder.model(model_rank).get("param_shapes")) or not folder.has_optimizer_files:
        return stated or []
    groups: dict[int, Counter[str]] = defaultdict(Counter)
    for data_rank in range(folder.degrees.data):
        own = folder.load(FileKind.OPTIMIZER, data_rank, model_rank)["optimizer_state_dict"]
        for group, fragments in enumerate(own["param_slice_mappings"]):
            groups[group].update({n: each.attributes()["numel"] for n, each in fragments.items()})
    rank = model_rank % folder.degrees.tensor
    return [
        {name: _shape_of(folder, name, numel, rank) for name, numel in sizes.items()}
        for sizes in groups.values()
    ]


def _shape_of(folder: Folder, name: str, numel: int, rank: int) -> torch.Size:
    layer = layer_of(name)
    key = name.removeprefix(layer)
    if not layer.startswith(TIED):
        return torch.Size(folder.load(FileKind.LAYER, int(layer[:-1]), rank)[key].view.shape)
    layers = (
        folder.load(FileKind.LAYER, *at) for at in folder.files[FileKind.LAYER] if at[1] == rank
    )
    shapes = {own[key].view.shape for own in layers if key in own and own[key].view.numel == numel}
    if len(shapes) != 1:
        raise folder.refuse(f"no layer's file shows the shape of {name}. One may be missing.")
    return torch.Size(shapes.pop())


class Layers:
    """All tensors count as the first stage's, since their files do not say whose they are.

    Attributes:
        files: For each tensor, the name of its file.
        tied: The names by number that were left out, and the tied module's name for each.
    """

    def __init__(self, folder: Folder) -> None:
        if folder.files[FileKind.EXPERT]:
            raise folder.refuse(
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
                if isinstance(value, Stored):
                    self.tensors[key := ShardKey(f"{number}.{name}", 0, rank)] = value.source()
                    self.files[key] = [folder.file(FileKind.LAYER, number, rank).path.name]
        for layer in {layer_of(name) for name in self._named_by_stages()}:
            if not layer.startswith(TIED):
                folder.file(FileKind.LAYER, int(layer[:-1]), 0)

    def name_tied(self, masters: Mapping[ShardKey, Source]) -> None:
        """Give the layers that hold a tied module's `masters` that module's name."""
        numbered = {layer_of(name) for name in self._trained()}
        modules: dict[tuple[str, int], dict[str, Source]] = {}
        for key, master in masters.items():
            if key.name.startswith(TIED) and key.rank == 0:
                module = layer_of(key.name)
                modules.setdefault((module, key.stage), {})[key.name.removeprefix(module)] = master
        for layer in {layer_of(key.name): None for key in self.tensors if modules}:
            for (module, stage), of_module in modules.items():
                if layer not in numbered and self._holds(layer, of_module):
                    self._rename(layer, module, stage)
                    break
        # Any other layer outside the optimizer is frozen, unless a tied module lacks its file.
        for (module, _), of_module in modules.items():
            if not any(name.startswith(module) for name in self.tied.values()):
                self._check_has_no_likeness(of_module, numbered)

    def may_lack_files(self) -> bool:
        """Whether stage 0's optimizers, which have no names, leave room for another layer."""
        folder, sizes, listed = self._folder, Counter[int](), 0
        if all(self._groups):
            return False
        for rank in range(folder.degrees.model):
            own = folder.model(rank).get("optimizer") or {}
            own = own.get("optimizer_state_dict", own)
            listed += sum(len(group["params"]) for group in own.get("param_groups", ()))
            for state in own.get("state", {}).values():
                tensors = (each for each in state.values() if isinstance(each, Stored))
                sizes[max((each.view.numel for each in tensors), default=0)] += 1
        buffers = set(self._named_by_stages())
        held = Counter(s.shape.numel() for k, s in self.tensors.items() if k.name not in buffers)
        is_flat = "fp32_groups_flat" in (folder.first.get("optimizer") or {})
        if is_flat:
            return sum(sizes.elements()) != sum(held.elements())
        # An optimizer may list frozen parameters too, for which it has no state.
        return not sizes or bool(sizes - held) or listed > held.total()

    def notes(self) -> list[str]:
        numbers = {number for number, _ in self._folder.files[FileKind.LAYER]}
        if not (gaps := sorted(set(range(max(numbers, default=0))) - numbers)):
            return []
        return [
            f"The pipeline's layers {gaps} have no file. That is right for a function, but a "
            "frozen layer needs one."
        ]

    def _holds(self, layer: str, masters: dict[str, Source]) -> bool:
        own = {name: self.tensors.get(ShardKey(layer + name, 0, 0)) for name in masters}
        return all(each and is_rounded_copy(each, masters[name]) for name, each in own.items())

    def _check_has_no_likeness(self, masters: dict[str, Source], numbered: set[str]) -> None:
        name, master = next(iter(masters.items()))
        for key, own in self.tensors.items():
            layer = layer_of(key.name)
            if layer not in numbered and key.name == layer + name and own.shape == master.shape:
                raise self._folder.refuse(
                    f"the tied layer in {self.files[key][0]} is not what the optimizer's files "
                    "have for it, so these files are from different saves. Copy them again."
                )

    def _rename(self, layer: str, module: str, stage: int) -> None:
        for key in [key for key in self.tensors if key.name.startswith(layer)]:
            new = ShardKey(module + key.name.removeprefix(layer), stage, key.rank)
            self.tensors[new], self.files[new] = self.tensors.pop(key), self.files.pop(key)
            self.tied[key.name] = new.name

    def _trained(self) -> Iterable[str]:
        return (name for groups in self._groups for shapes in groups for name in shapes)

    def _named_by_stages(self) -> Iterable[str]:
        yield from self._trained()
        for rank in range(self._folder.degrees.model):
            yield from self._folder.model(rank)["buffer_names"]
