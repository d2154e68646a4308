"""`paraminit convert`: any checkpoint that can be read, as a Hub-style folder."""

import json
import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit.build.context import InitContext
from paraminit.build.load import load
from paraminit.errors import WeightsError
from paraminit.managed.laziness import some_of
from paraminit.saving.casting import cast
from paraminit.saving.contents import ADAPTER, Contents
from paraminit.saving.writer import save, write_folder
from paraminit.weights import Checkpoint, hub, open_weights
from paraminit.weights.folders import INDEX
from paraminit.weights.nesting import HOLDERS
from paraminit.weights.opening import open_as_stored
from paraminit.weights.quantized import dequantized

# Configs, and the files of tokenizers and processors.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


def convert_tensors(source: str, folder: str, dtype: torch.dtype | None) -> None:
    """With no model to go by, the keys stay as they are."""
    (checkpoint,) = open_weights(source, dtype)
    tensors = _without_optimizer(checkpoint)
    state: dict[str, torch.Tensor] = {
        key: tape.from_source(cast(key, values, dtype)) for key, values in tensors.items()
    }
    files = {path.name: path for path in _companions(source)}
    stem, config = ADAPTER if "adapter_config.json" in files else "model", {}
    if "config.json" in files:
        config = json.loads(files["config.json"].read_bytes())
        stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
        config.pop("quantization_config", None)
        for key in {"dtype", "torch_dtype"} & set(config) if dtype else ():
            config[key] = str(dtype).removeprefix("torch.")

    def write_configs(side: Path) -> None:
        _copy(files.values(), side)
        if config:
            (side / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    write_folder(lambda: Contents({stem: state}, write_configs), folder, "5GB")


def convert_model(
    source: str,
    folder: str,
    dtype: torch.dtype | None,
    build: Callable[[], nn.Module],
    home: str | None,
    adapter: str | None,
) -> None:
    """Load `source` into the lazy model, merge the adapter, and save. `home` has its config."""
    (checkpoint,) = open_as_stored(source)
    with InitContext("cpu", lazy=True):
        model: Any = build()
        if home == source and not checkpoint.quantization:
            model = _from_pretrained(type(model), source, dtype)
        else:
            load(model.to(_widest_dtype(checkpoint, dtype)), source, strict=True)
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    files = _companions(home) if home else []
    vars(getattr(model, "config", model)).pop("quantization_config", None)
    if generation := [path for path in files if path.name == "generation_config.json"]:
        model.generation_config = model.generation_config.from_pretrained(generation[0].parent)
    save(model, folder, dtype=dtype)
    _copy((path for path in files if not Path(folder, path.name).exists()), Path(folder))


def _from_pretrained(cls: Any, source: str, dtype: torch.dtype | None) -> nn.Module:
    name, _, revision = (source, "", "") if Path(source).exists() else source.partition("@")
    model, found = cls.from_pretrained(
        name, revision=revision or None, dtype=dtype or "auto", output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise WeightsError(f"{source} lacks {some_of(missing)}, which would be saved as random.")
    return model


def _widest_dtype(checkpoint: Checkpoint, wanted: torch.dtype | None) -> torch.dtype:
    """One that loses no digit of any weight."""
    tensors = _without_optimizer(dequantized(checkpoint, wanted)).values()
    dtypes = {each.dtype for each in tensors if each.dtype.is_floating_point}
    if len(dtypes) == 1:
        return dtypes.pop()
    if wanted is None:
        message = "The weights' dtypes differ, so all become float32. See --dtype."
        warnings.warn(message, stacklevel=1)
    return torch.float32


def _without_optimizer(checkpoint: Checkpoint) -> dict[str, tape.Source]:
    """A trainer's save holds the model under a name of its own, beside the optimizer."""
    tensors = checkpoint.weights()
    holders = {key.partition(".")[0] for key in tensors}
    if len(tensors) < len(checkpoint.tensors) and len(holders) == 1 and holders <= HOLDERS:
        return {key.partition(".")[2]: each for key, each in tensors.items()}
    return tensors


def _companions(name: str) -> list[Path]:
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = hub.download_matching(name, _COMPANIONS)
    if not any(folder.glob("*config.json")):
        return []
    found = (path for pattern in _COMPANIONS for path in folder.glob(pattern))
    return [path for path in found if path.is_file() and not path.name.endswith(INDEX)]


def _copy(files: Iterable[Path], folder: Path) -> None:
    for path in files:
        shutil.copyfile(path, folder / path.name)
