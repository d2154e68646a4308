"""Find the folder that has a checkpoint's config and tokenizer."""

import os
from collections.abc import Iterable
from pathlib import Path

from paraminit.weights import hub, zero
from paraminit.weights.folders import ADAPTER_CONFIG, CONFIG


def folder_of(name: str, patterns: Iterable[str]) -> Path:
    """Return the local folder for `name`, which is a folder, a file in it, or a Hub id.

    For a Hub id, the files that match `patterns` are downloaded into the cache.
    """
    if os.path.lexists(path := Path(name).expanduser()):
        return path if path.is_dir() else path.parent
    if not hub.is_model_id(name):
        raise FileNotFoundError(
            f"{name!r} is not a folder, a Hub id or of the form package.module:function."
        )
    return hub.download_matching(name, patterns)


def home_of_weights(folder: Path) -> Path:
    """Return the folder with the config for the weights in `folder`.

    Engines put their shard files one level below the config, and verl puts the config one level
    below the shard files.
    """
    if _has_config(folder):
        return folder
    if _has_config(folder / "huggingface"):
        return folder / "huggingface"
    is_deepspeeds = zero.is_zero_folder(folder) and (folder.parent / zero.LATEST).is_file()
    return folder.parent if is_deepspeeds or folder.name == "pytorch_model_fsdp_0" else folder


def _has_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()
