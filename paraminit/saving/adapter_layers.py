"""Refuse to save an adapter whose layers are no longer in the model.

PEFT saves the adapter layers that it finds, and says nothing of those that other code has replaced,
as DeepSpeed's AutoTP does. The config still names them, so they would load untrained. Only layers
that have parameters on this rank are checked, because a pipeline stage lacks the others.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from paraminit._compat import hf_saving
from paraminit.managed.laziness import some_of
from paraminit.modules.matcher import plain_name


def check_has_layers(model: Any, base: nn.Module, adapter: str) -> None:
    """Raise if a module that the adapter's config names has no adapter layer in `base`."""
    config = model.peft_config[adapter]
    if config.is_prompt_learning:
        return
    # A module that was added after the adapter may match the config too. A `PeftModel` lists the
    # modules that it adapted, though transformers' own `add_adapter` does not.
    listed = getattr(model, "targeted_module_names", None)
    adapted = None if listed is None else set(map(plain_name, listed))
    if bare := list(_bare_targets(base, config, adapted)):
        raise layers_are_gone(adapter, f"in {some_of(bare)}, which its config names")


def layers_are_gone(adapter: str, where: str) -> ValueError:
    return ValueError(
        f"The adapter {adapter!r} has no layer {where}. Nothing was saved. DeepSpeed's AutoTP "
        "drops the adapter of each layer that it cuts, so train without tensor_parallel. After "
        "merge_and_unload() or unload(), save the model that the call returned. If the module was "
        "added after the adapter, give it a name that the config does not match."
    )


def _input_embedding(base: Any) -> list[str]:
    """Return the input embedding's name in a list, which is empty if this stage lacks it."""
    try:
        embedding = base.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    return [name for name, module in base.named_modules() if module is embedding]


def _bare_targets(base: nn.Module, config: Any, adapted: set[str] | None) -> Iterator[str]:
    """Yield the names of the modules that `config` targets but that have no adapter layer."""
    tokens = getattr(config, "trainable_token_indices", None)
    wrapped = [*(getattr(config, "modules_to_save", None) or ())]
    if isinstance(tokens, dict):
        wrapped += tokens
    elif tokens:
        wrapped += _input_embedding(base)
    module_suffixes = tuple(f".{name}" for name in wrapped)
    parameter_suffixes = tuple(
        f".{name}" for name in getattr(config, "target_parameters", None) or ()
    )
    adapter_prefixes: tuple[str, ...] = ()
    for name, module in base.named_modules():
        if hf_saving.is_adapter_layer(module):
            adapter_prefixes += (f"{name}.",)
        if f"{name}.".startswith(adapter_prefixes):
            continue
        parameter_names = [f".{name}.{key}" for key, _ in module.named_parameters(recurse=False)]
        is_target = bool(parameter_names) and hf_saving.is_adapter_target(config, name)
        is_target &= adapted is None or plain_name(name) in adapted
        is_wrapped = f".{name}".endswith(module_suffixes) and any(True for _ in module.parameters())
        if (
            is_target
            or is_wrapped
            or any(key.endswith(parameter_suffixes) for key in parameter_names)
        ):
            yield name
