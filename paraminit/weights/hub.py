"""Fetch a model's weights from the Hugging Face Hub, and its config only if they need it."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from paraminit.weights.checkpoint import refuse
from paraminit.weights.folders import CONFIG, INDEX, PICKLE_SUFFIXES, USUAL_NAMES, read_index

_PART = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repo>{_PART}(/{_PART})?)(/(?P<folder>[\w./-]+))?(@(?P<revision>\S+))?")


def is_model_id(text: str) -> bool:
    """Whether a path that does not exist reads as `owner/name[/subfolder][@revision]`."""
    is_file = text.endswith((".safetensors", ".json", ".gguf", *PICKLE_SUFFIXES))
    return bool(_ID.fullmatch(text)) and not is_file and not Path(text.split("/")[0]).exists()


def download(model_id: str) -> Path:
    """The cached weights file or index."""
    problem = "there is no such file or folder, and"
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        cause = f"{problem} a Hub model id needs `pip install huggingface_hub`."
        raise refuse(model_id, cause) from error
    match = _ID.fullmatch(model_id)
    assert match is not None
    repo, folder = match["repo"], match["folder"]

    def fetch(name: str, revision: str | None) -> Path:
        return Path(hf_hub_download(repo, name, subfolder=folder, revision=revision))

    for name in USUAL_NAMES:
        try:
            path = fetch(name, match["revision"])
        except errors.EntryNotFoundError as error:
            absent = error
            continue
        except (OSError, ValueError) as error:
            raise refuse(model_id, f"{problem} the Hub says: {error}") from error
        commit = _commit(path, folder)  # keeps all shards of one version
        for shard in read_index(path) if name.endswith(INDEX) else ():
            try:
                fetch(shard, commit)
            except (errors.EntryNotFoundError, OSError) as error:
                raise refuse(model_id, f"its shard {shard} cannot be fetched: {error}") from error
        return path
    raise refuse(model_id, f"{problem} no weights were found on the Hub: {absent}")


def download_config(model_id: str, weights: Path) -> None:
    """Put the config of the same commit, if it has one, beside the downloaded `weights`."""
    from huggingface_hub import errors, hf_hub_download

    match = _ID.fullmatch(model_id)
    assert match is not None
    repo, folder = match["repo"], match["folder"]
    try:
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(repo, CONFIG, subfolder=folder, revision=_commit(weights, folder))
    except OSError as error:
        raise refuse(model_id, f"its {CONFIG} cannot be fetched: {error}") from error


def download_matching(model_id: str, patterns: Iterable[str]) -> Path:
    """The cached folder, with the files whose names match."""
    from huggingface_hub import snapshot_download

    match = _ID.fullmatch(model_id)
    assert match is not None
    folder = Path(match["folder"] or "")
    wanted = [(folder / pattern).as_posix() for pattern in patterns]
    return (
        snapshot_download(match["repo"], revision=match["revision"], allow_patterns=wanted) / folder
    )


def _commit(path: Path, folder: str | None) -> str:
    """A snapshot's folder is named for its commit."""
    return path.parents[len(Path(folder or "").parts)].name
