"""What torch's optimizers keep to themselves."""

from typing import Any


def has_load_hooks(optimizer: Any) -> bool:
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return bool(before or optimizer._optimizer_load_state_dict_post_hooks)
