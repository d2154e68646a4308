"""Shallow copies of modules and of module trees. A copy shares the original's tensors."""

from collections.abc import Callable

from torch import nn

from paraminit._compat.torch_module import children_of, set_children
from paraminit.modules.holdings import join


def shallow_copy(module: nn.Module, cls: type[nn.Module] | None = None) -> nn.Module:
    """Return an instance of `cls`, by default the module's class, with the same attributes.

    Unlike `copy.copy`, this runs no hooks such as `__reduce_ex__`.
    """
    copy = object.__new__(cls or type(module))
    vars(copy).update(vars(module))
    return copy


def copy_tree(
    root: nn.Module,
    copy_one: Callable[[str, nn.Module], nn.Module] = lambda _, module: shallow_copy(module),
    unwrap: Callable[[nn.Module], nn.Module] = lambda module: module,
) -> nn.Module:
    """Copy each module once, parents first, and give each copy the copies of its children.

    `copy_one` gets a module's first name and the module. The copy lacks the wrappers that
    `unwrap` removes.
    """
    return _copy("", root, copy_one, unwrap, {})


# This is not nested in `copy_tree`, because a recursive closure is a reference cycle, which would
# keep tensors alive.
def _copy(
    name: str,
    module: nn.Module,
    copy_one: Callable[[str, nn.Module], nn.Module],
    unwrap: Callable[[nn.Module], nn.Module],
    copies: dict[int, nn.Module],
) -> nn.Module:
    module = unwrap(module)
    if id(module) not in copies:
        copy = copies[id(module)] = copy_one(name, module)
        children = {
            key: None if child is None else _copy(join(name, key), child, copy_one, unwrap, copies)
            for key, child in children_of(module).items()
        }
        set_children(copy, children)
    return copies[id(module)]
