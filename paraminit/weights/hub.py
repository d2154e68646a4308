"""Fetch a model's weights from the Hugging Face Hub, and its config only if they need it."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from paraminit.weights.checkpoint import load_error
from paraminit.weights.folders import (
    ADAPTER_NAMES,
    CONFIG,
    INDEX,
    MODEL_NAMES,
    PICKLE_SUFFIXES,
    read_index,
)

_NOT_LOCAL = "there is no such file or folder, and"
_PART = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repo>{_PART}(/{_PART})?)(/(?P<folder>[\w./-]+))?(@(?P<revision>\S+))?")


def is_model_id(text: str) -> bool:
    """Return whether a path that does not exist reads as `owner/name[/subfolder][@revision]`."""
    is_file = text.endswith((".safetensors", ".json", ".gguf", *PICKLE_SUFFIXES))
    return bool(_ID.fullmatch(text)) and not is_file and not Path(text.split("/")[0]).exists()


def download(model_id: str) -> Path:
    """Download a model's weights, and return the path of the cached weight file or index."""
    for name in (*MODEL_NAMES, *ADAPTER_NAMES):
        if (path := _fetch(model_id, name)) is not None:
            if name.endswith(INDEX):
                for shard in read_index(path):
                    if _fetch(model_id, shard, beside=path) is None:
                        raise load_error(model_id, f"its shard {shard} is missing.")
            return path
    raise load_error(model_id, f"{_NOT_LOCAL} no weights were found on the Hub or in its cache.")


def download_config(model_id: str, weights: Path) -> None:
    """Put the config of the same commit, if it has one, beside the downloaded `weights`."""
    _fetch(model_id, CONFIG, beside=weights)


def _fetch(model_id: str, name: str, beside: Path | None = None) -> Path | None:
    """Download one file and return its path. Return None only if it is known not to exist.

    With `beside`, the file comes from the same commit as that cached file.
    """
    try:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        cause = f"{_NOT_LOCAL} a Hub model id needs `pip install huggingface_hub`."
        raise load_error(model_id, cause) from error
    match = _ID.fullmatch(model_id)
    assert match is not None
    repo, folder = match["repo"], match["folder"]
    revision = _commit(beside, folder) if beside else match["revision"]
    try:
        return Path(hf_hub_download(repo, name, subfolder=folder, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # The Hub gave no answer. The cache may remember that it has no such file.
        in_repo = PurePosixPath(folder or "", name).as_posix()
        if constants.HF_HUB_OFFLINE or try_to_load_from_cache(repo, in_repo, revision=revision):
            return None
        raise load_error(
            model_id,
            f"{_NOT_LOCAL} the Hub did not say whether it has {name}: {error.__cause__ or error} "
            "Try again, or set HF_HUB_OFFLINE=1 to use only what is in the cache.",
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise load_error(model_id, f"{_NOT_LOCAL} the Hub says of {name}: {error}") from error


def download_matching(model_id: str, patterns: Iterable[str]) -> Path:
    """Download the files whose names match `patterns`, and return their cached folder."""
    from huggingface_hub import snapshot_download

    match = _ID.fullmatch(model_id)
    assert match is not None
    folder = Path(match["folder"] or "")
    wanted = [(folder / pattern).as_posix() for pattern in patterns]
    return (
        snapshot_download(match["repo"], revision=match["revision"], allow_patterns=wanted) / folder
    )


def _commit(path: Path, folder: str | None) -> str:
    """Return the commit of a cached file, which is the name of its snapshot's folder."""
    return path.parents[len(Path(folder or "").parts)].name
