"""Give a filled model's tensors and config the form that `save_pretrained` would write."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from paraminit._compat import hf_saving
from paraminit.converting import configs
from paraminit.converting.filling import Filled
from paraminit.converting.ties import tensor_of
from paraminit.loading.conversions import is_pretrained
from paraminit.loading.entries import find_entries
from paraminit.saving.contents import StateDict


def published(
    filled: Filled, absent: Collection[str], config: configs.Json | None, before: configs.Json
) -> tuple[StateDict, configs.Json | None]:
    """Return the state dict and the config to write, without the `absent` names.

    `config` is the content of config.json. `before` has the model's settings as it was first built.
    """
    model: Any = filled.model
    entries = find_entries(model)
    state = {name: tensor_of(entry) for name, entry in entries.items() if name not in absent}
    if config is None or not is_pretrained(model):
        return state, config
    after = configs.values_of(model.config)
    if after.get("model_type") == before.get("model_type"):
        config = configs.with_changes(config, before, after)
    else:  # the model is only a part of the checkpoint's model
        config = model.config.to_diff_dict()
    config["architectures"] = [type(model).__name__]
    has_parted = any(len({id(state.get(name)) for name in names}) > 1 for names in filled.groups)
    if has_parted:
        # Some tied names have different values, so all names are saved. If the class's config
        # cannot turn ties off, `from_pretrained` still leaves tensors untied whose values differ.
        config = configs.untied(config, type(model.config)) or config
    else:
        state = _each_tie_once(model, state)
    return hf_saving.as_published(model, state), config


def _each_tie_once(model: Any, state: StateDict) -> StateDict:
    """Return `state` with each tied tensor under only the name that transformers would save."""
    # transformers finds ties by address, so each tensor is represented by a real tensor of one
    # element.
    memory = functools.cache(lambda _: torch.empty(1, device="cpu"))
    kept = hf_saving.keys_to_save(
        model, {name: memory(id(tensor)) for name, tensor in state.items()}
    )
    # transformers also drops tensors that the class can recompute. The source had them, so they
    # stay.
    saved = {id(state[name]) for name in kept}
    return {name: state[name] for name in (*kept, *(n for n in state if id(state[n]) not in saved))}
