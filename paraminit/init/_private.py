"""This folder's use of torch's private API. tests/init/test_private.py notices when it moves."""

from torch import nn
from torch.optim.optimizer import _foreach_supported_types as optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as utility_types


def allow_foreach(cls: type[nn.Parameter]) -> None:
    """Optimizers choose their fast kernels by exact type. DTensor enrols in the same way."""
    optimizer_types.append(cls)
    if nn.Parameter in utility_types:
        utility_types.append(cls)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """By value: a handle would not follow the module through deepcopy."""
    hooks = module._forward_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]


STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))
