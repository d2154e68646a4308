"""The format of the folder `optimizer_state/` that `save(optimizer=)` writes beside the weights.

`state.safetensors`, or its shard files, has whole tensors under keys such as `NAME.exp_avg`, where
`NAME` is the parameter's. State that cannot be joined has a key for each rank, such as
`rank0.NAME.KEY`. `state.json`, the *manifest*, has everything else, and refers to those tensors by
key. It also has an id that is repeated in the header of each safetensors file of the same save,
which shows whether other code has since replaced the weights. `buffers.pt` exists only if ZeRO-3's
ranks differed in some buffers, and has each rank's values as `RANK.NAME`.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.resuming.rank_buffers import RankBuffers
from paraminit.resuming.saved import SavedOptimizer, SavedParameter
from paraminit.weights import folders
from paraminit.weights.checkpoint import Checkpoint, load_error
from paraminit.weights.files import File
from paraminit.weights.opening import open_as_saved
from paraminit.weights.safetensors import read_safetensors

FORMAT = 1
STEM, MANIFEST = "optimizer_state/state", "optimizer_state/state.json"
_BUFFERS = "optimizer_state/buffers.pt"
ID_IN_HEADER = "paraminit_save"


class InFile(NamedTuple):
    """Stands for the tensor with this key while the manifest is written."""

    key: str


class LocalPart(NamedTuple):
    """One rank's part of a DTensor whose shape differs from its parameter's."""

    local: Any
    shape: list[int]
    placements: list[Any]


def encode(value: Any) -> Any:
    """Convert `value` to JSON data. A type that JSON lacks becomes `{"$TAG": ...}`."""
    if isinstance(value, InFile):
        return {"$tensor": value.key}
    if isinstance(value, LocalPart):
        return {"$part": encode(list(value))}
    if isinstance(value, torch.Tensor):
        return {"$values": encode([value.tolist(), value.dtype])}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, list | tuple):
        items = [encode(item) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        is_counter = isinstance(value, Counter)
        if not is_counter and all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$counter" if is_counter else "$dict": encode(list(map(list, value.items())))}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"The optimizer holds a {type(value).__name__}, and only plain values and tensors can be "
        "saved. Save its state_dict() with torch.save."
    )


def decode(value: Any, tensors: dict[str, Source]) -> Any:
    """Reverse `encode`. A reference to a tensor becomes its source in `tensors`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    decoded = {key: decode(item, tensors) for key, item in value.items()}
    if not (tag := next(iter(decoded), "")).startswith("$"):
        return decoded
    makers: dict[str, Callable[[Any], Any]] = {
        "$tensor": tensors.__getitem__,
        "$part": lambda fields: LocalPart(*fields),
        "$values": lambda pair: torch.tensor(pair[0], dtype=pair[1], device="cpu"),
        "$dtype": lambda name: vars(torch)[name],
        "$float": float,
        "$tuple": tuple,
        "$dict": dict,
        "$counter": lambda pairs: Counter(dict(pairs)),
    }
    return makers[tag](decoded[tag])


def dumps(manifest: dict[str, Any]) -> str:
    return json.dumps(manifest, indent=1, allow_nan=False) + "\n"


def in_own_folder(folder: Path) -> SavedOptimizer:
    """Open the optimizer state in `folder`, and check that it belongs to the weights there."""
    manifest = folders.read_json(path := folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        cause = f"it has format {manifest.get('format')!r}, and this paraminit reads {FORMAT}."
        raise load_error(path, f"{cause} Upgrade paraminit.")
    try:
        for stem in manifest["weights"]:
            _tensors_of(folder, stem, manifest["id"])
        manifest = decode(manifest, _tensors_of(folder, STEM, manifest["id"]))
        parameters = {
            name: SavedParameter(**entry) for name, entry in manifest["parameters"].items()
        }
        by_rank = {(entry["rank"], entry["slot"]): entry["state"] for entry in manifest["by_rank"]}
        described = {key: manifest[key] for key in ("layout", "groups", "kind", "engine")}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise load_error(path, f"it is damaged ({error!r}).") from error
    saved = SavedOptimizer(str(folder), parameters=parameters, by_rank=by_rank, **described)
    if ranks := manifest.get("ranks_with_buffers"):
        saved.buffers = _read_buffers(folder, ranks)
    return saved


def write_buffers(folder: Path, by_rank: list[dict[str, torch.Tensor]]) -> None:
    named = {
        f"{rank}.{name}": buffer
        for rank, buffers in enumerate(by_rank)
        for name, buffer in buffers.items()
    }
    torch.save(named, folder / _BUFFERS)


def _read_buffers(folder: Path, ranks: int) -> RankBuffers:
    if not (folder / _BUFFERS).is_file():
        raise load_error(folder, f"{_BUFFERS} is missing.")
    (saved,) = open_as_saved(folder / _BUFFERS)
    by_rank = [Checkpoint(saved.label, {}) for _ in range(ranks)]
    for key, source in saved.tensors.items():
        rank, _, name = key.partition(".")
        by_rank[int(rank)].tensors[name] = source
    names = {name: None for checkpoint in by_rank for name in checkpoint.tensors}
    return RankBuffers(ranks, by_rank.__getitem__, lambda: list(names))


def files_in(folder: Path) -> list[str]:
    """Return the files of an earlier save's optimizer, which the next save replaces or removes."""
    if not (folder / MANIFEST).is_file():
        return []
    try:
        tensors = _files_of(folder, STEM)
    except WeightsError:
        tensors = []  # a damaged index is removed, and the files that it may have named stay
    names = [MANIFEST, _BUFFERS, f"{STEM}.safetensors{folders.INDEX}", *tensors]
    return [name for name in names if (folder / name).is_file()]


def _files_of(folder: Path, stem: str) -> list[str]:
    single = folders.inside(folder / MANIFEST, f"{stem}.safetensors")
    if not (index := folder / f"{single}{folders.INDEX}").exists():
        return [single]
    shards = [name for name in folders.read_index(index) if "/" not in name]
    shards = [(Path(single).parent / name).as_posix() for name in shards]
    return [*shards, single] if (folder / single).exists() else shards


def _tensors_of(folder: Path, stem: str, save: str) -> dict[str, Source]:
    """Return the tensors in the files of `stem`. Raise unless each file has the id `save`."""
    tensors: dict[str, Source] = {}
    for name in _files_of(folder, stem):
        if not (folder / name).exists():
            raise load_error(folder, f"{name} is missing.")
        contents = read_safetensors(File(folder / name))
        if (contents.metadata or {}).get(ID_IN_HEADER) != save:
            raise load_error(
                folder,
                f"{name} is not from the save that wrote {MANIFEST}, so the optimizer's state does "
                "not belong to these weights. To load the weights alone, leave out optimizer=.",
            )
        tensors |= contents.tensors
    return tensors
