"""Find a model's repeated units, such as its transformer blocks, without help from the user.

The search goes by structure. A "composite" module has children and no attribute named `weight`. A
unit is a composite member of a container such as a `ModuleList`, or one of several numbered
siblings such as `block1` and `block2`. A "stage" is a repeated module that contains blocks, such as
`layer1` of a ResNet. Block classes that a Hugging Face model declares refine the result. A model
with no units and no declared blocks falls back on its repeated single layers.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from paraminit._compat import hf
from paraminit._compat.torch_module import children_of, parameters_of
from paraminit.modules.holdings import join
from paraminit.modules.matcher import class_matcher, class_name, unwrap

Named = tuple[str, nn.Module]
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_repeats(model: nn.Module) -> list[Named]:
    """Return the outermost repeated units, or else the declared blocks, or else repeated layers."""
    declared: set[str] = set()
    for module in model.modules():
        on_instance = vars(module).get(hf.BLOCK_CLASSES)
        declared.update(on_instance or getattr(type(module), hf.BLOCK_CLASSES, None) or ())

    def is_declared(module: nn.Module) -> bool:
        return any(base.__name__ in declared for base in type(module).__mro__)

    # Libraries also declare embeddings and small parts of blocks, so keep only the declared classes
    # that occur in a list or dict of modules.
    stacked = {
        class_name(member)
        for module in model.modules()
        if isinstance(module, nn.ModuleList | nn.ModuleDict)
        for _, member in members("", module)
        if is_declared(member)
    }
    root = unwrap("", model)
    units = _units(*root, set(), set())
    if kinds := stacked & {class_name(module) for _, module in units}:
        # A module of a block's class counts outside a stack too, such as an extra prediction layer.
        return _units(*root, kinds, set())
    if stacked:
        # The repeated units are stages, and the declared blocks lie inside them.
        return list(outermost(*root, lambda _, module: class_name(module) in stacked))
    return (
        units
        or list(outermost(*root, lambda _, module: is_declared(module)))
        or list(_layers(*root, set()))
    )


def children(name: str, module: nn.Module) -> Iterator[Named]:
    """Yield each child, unwrapped, with its dotted name. A child with two names comes twice."""
    for key, child in children_of(module).items():
        if child is not None:
            yield unwrap(join(name, key), child)


def members(name: str, module: nn.Module) -> Iterator[Named]:
    """Yield the children, but replace each child that has no forward with its own members."""
    for child in children(name, module):
        if has_forward(child[1]):
            yield child
        else:
            yield from members(*child)


def outermost(
    name: str, module: nn.Module, matches: Callable[[str, nn.Module], bool]
) -> Iterator[Named]:
    """Yield the descendants that match, without looking inside them."""
    for child in children(name, module):
        if matches(*child):
            yield child
        else:
            yield from outermost(*child, matches)


def has_forward(module: nn.Module) -> bool:
    """Return whether `module` has a forward, unlike a mere container such as a `ModuleList`."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def repeated_members(name: str, module: nn.Module) -> list[Named]:
    """Return the members of a container that count as units.

    In a list, all composite members count. Elsewhere, their class must occur more than once.
    """
    if not isinstance(module, _CONTAINERS):
        return []
    units = [member for member in members(name, module) if _is_composite(member[1])]
    if isinstance(module, nn.ModuleList) or (
        isinstance(module, nn.ModuleDict) and all(key.isdigit() for key in module)
    ):
        return units
    return _of_repeated_class(units)


def _units(name: str, module: nn.Module, kinds: set[str], seen: set[nn.Module]) -> list[Named]:
    """Return the outermost units under `module`. Classes named in `kinds` always count."""
    if module in seen or not _is_composite(module):
        return []
    seen.add(module)
    repeated = {unit for _, unit in repeated_members(name, module)}
    numbered = _numbered_children(module)
    units: list[Named] = []
    candidates = members(name, module) if repeated else children(name, module)
    for path, child in candidates:
        is_stage = type(child) is nn.Sequential and repeated_members(path, child)
        if (child in repeated and not is_stage) or class_name(child) in kinds:
            units.append((path, child))
        elif inner := _units(path, child, kinds, seen):
            units += inner
        elif child in numbered:
            units.append((path, child))
    return units


def _numbered_children(module: nn.Module) -> set[nn.Module]:
    """Return composite children named like `block1` and `block2`, or a Sequential's only child."""
    units = [
        unit for unit in children("", module) if _is_composite(unit[1]) and has_forward(unit[1])
    ]
    if isinstance(module, nn.Sequential):
        lone = len(module) == len(units) == 1 and type(units[0][1]) is not nn.Sequential
        return {units[0][1]} if lone else set()
    kinds = [(re.sub(r"\d+", "#", name), class_name(unit)) for name, unit in units]
    counts = Counter(kinds)
    return {unit for (_, unit), kind in zip(units, kinds, strict=True) if counts[kind] > 1}


def _layers(name: str, module: nn.Module, seen: set[nn.Module]) -> Iterator[Named]:
    """Yield repeated single layers, such as the Linears of an MLP."""
    if module in seen or not _is_composite(module):
        return
    seen.add(module)
    layers: list[Named] = []
    if isinstance(module, _CONTAINERS):
        is_norm = class_matcher("norm")
        layers = [c for c in children(name, module) if _is_layer(c[1]) and not is_norm(*c)]
        if not isinstance(module, nn.ModuleList):
            layers = _of_repeated_class(layers)
    chosen = {layer for _, layer in layers}
    for child in children(name, module):
        if child[1] in chosen:
            yield child
        else:
            yield from _layers(*child, seen)


def _of_repeated_class(modules: list[Named]) -> list[Named]:
    """Return the modules whose class occurs more than once among `modules`."""
    counts = Counter(class_name(module) for _, module in modules)
    return [named for named in modules if counts[class_name(named[1])] > 1]


def _has_weight(module: nn.Module) -> bool:
    # `hasattr` on the instance would compute a parametrized weight. Adapters have `weight` as a
    # property of their class.
    return any("weight" in names for names in (parameters_of(module), vars(module))) or hasattr(
        type(module), "weight"
    )


def _is_composite(module: nn.Module) -> bool:
    return bool(children_of(module)) and not _has_weight(module)


def _is_layer(module: nn.Module) -> bool:
    """Return whether `module` is a single callable layer with parameters of its own."""
    has_own = _has_weight(module) or (bool(parameters_of(module)) and not children_of(module))
    return has_own and has_forward(module)
