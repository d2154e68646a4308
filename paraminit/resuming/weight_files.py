"""Choose the weights that go with an optimizer's state.

A trainer's checkpoint may contain the model twice: in the engine's format, and as `save_pretrained`
writes it. The engine's copy is preferred, since it was saved with the optimizer. Under PEFT that
copy has only the trained adapter, so the other adapters come from PEFT's own files.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit.loading.adapters import Adapters
from paraminit.loading.entries import Found, find_entries
from paraminit.loading.rename import Rename
from paraminit.loading.ties import repeated
from paraminit.modules.matcher import unwrap
from paraminit.resuming import own_format, producers
from paraminit.resuming.producers import SavedBy
from paraminit.weights import folders
from paraminit.weights.opening import open_as_saved

_DEFAULT, _PROMPT = "default", "prompt_embeddings"
_OF_FSDP = {SavedBy.FSDP_FULL: producers.FULL_MODEL, SavedBy.FSDP_SHARDED: producers.SHARDED_MODEL}


def adapter_names(model: nn.Module) -> list[str]:
    """Return the names of the model's PEFT adapters, the active adapter first."""
    model = unwrap("", model)[1]
    if not isinstance(configs := getattr(model, "peft_config", None), dict) or not configs:
        return []
    active: Any = getattr(model, "active_adapters", [])
    active = active() if callable(active) else active  # a method in transformers' own models
    return list(dict.fromkeys([*active, *configs]))


def weights_in(
    path: Path, model: nn.Module, origin: SavedBy | None, *, other_adapters: bool
) -> list[Any]:
    """Return the weights in `path` as a list for `Load`, in which later items win."""
    if not path.is_dir():
        return [path]
    names = adapter_names(model)
    if origin is None and names and len(saved_by := producers.origins_of(path)) == 1:
        (origin,) = saved_by
    files = {name: file for name in names if (file := _adapter_file(path, name, names))}
    active = files.pop(names[0], None) if names else None
    others = [_by_full_name(model, name, file) for name, file in files.items() if other_adapters]
    return [*filter(None, others), _main_weights(path, origin, active)]


def renaming(model: nn.Module) -> Rename | None:
    """Return the rename rule for the active prompt's table, which PEFT saves under its own name."""
    if not (names := adapter_names(model)) or not hasattr(model, "prompt_encoder"):
        return None
    return {re.compile(rf"{_PROMPT}$"): _prompt_table(names[0])}


def _main_weights(folder: Path, origin: SavedBy | None, adapter: Path | None) -> Path:
    """Return the file or folder with the weights that were saved with the optimizer."""
    if origin is SavedBy.DEEPSPEED and (save := producers.zero_save_in(folder)):
        return save
    if origin in _OF_FSDP and (folder / _OF_FSDP[origin]).exists():
        return folder / _OF_FSDP[origin]
    if origin is not None and (file := _first_file(folder, folders.MODEL_NAMES) or adapter):
        return file
    has_two_parts = (folder / "model").is_dir() and (folder / "optimizer").is_dir()
    is_ours = (folder / own_format.MANIFEST).is_file()
    return folder / "model" if has_two_parts and not is_ours else folder


def _adapter_file(folder: Path, name: str, names: list[str]) -> Path | None:
    """Return the file of the adapter `name`, or None.

    PEFT gives each adapter but the default a subfolder. transformers saves the active adapter at
    the top.
    """
    at_top = _DEFAULT if _DEFAULT in names else names[0]
    in_subfolder = _first_file(folder / name, folders.ADAPTER_NAMES)
    return in_subfolder or (_first_file(folder, folders.ADAPTER_NAMES) if name == at_top else None)


def _first_file(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _by_full_name(model: nn.Module, adapter: str, file: Path) -> dict[str, torch.Tensor]:
    """Return an inactive adapter's tensors by their names in the model.

    The keys in its file leave out the adapter's name.
    """
    (checkpoint,) = open_as_saved(file)
    entries = find_entries(model)
    aliases = Adapters(model, adapter).aliases(entries, list(checkpoint.tensors))
    by_name: dict[str, Found] = {}
    for key, source in checkpoint.tensors.items():
        if source.shape == (0,):  # ZeRO-3 does not gather frozen weights for `Trainer`
            continue
        names = [entry.name for entry in aliases.get(key, ())]
        names = [_prompt_table(adapter)] if key == _PROMPT else names
        # A key without a place stays, so that `Load` reports it.
        for name in names or [key]:
            item = Found(source, [key])
            by_name[name] = (
                repeated(str(file), name, by_name[name], item) if name in by_name else item
            )
    return {name: tape.from_source(item.source) for name, item in by_name.items()}


def _prompt_table(adapter: str) -> str:
    return f"prompt_encoder.{adapter}.embedding.weight"
