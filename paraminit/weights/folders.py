"""Which files of a folder hold its weights, by the conventions of transformers and diffusers."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from paraminit.json_keys import unique_keys
from paraminit.weights.checkpoint import refuse
from paraminit.weights.files import File

INDEX = ".index.json"
# In the order in which `from_pretrained` prefers them.
USUAL_NAMES = [
    name + ending
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for ending in ("", INDEX)
] + ["adapter_model.safetensors", "adapter_model.bin"]
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
CONFIG = "config.json"
GGUF = (
    "it is in the GGUF format, which paraminit does not read. Load the model's safetensors "
    "release, or convert it with from_pretrained(gguf_file=...) and save_pretrained."
)
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")


def weight_files(folder: Path) -> list[Path]:
    """One index, or else the files that together hold each tensor once."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [name for name in names if name.endswith(".json") and ".index." in name]
    tensors = [name for name in names if name.endswith(".safetensors")]
    pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
    shards = [name for name in pickles if _NUMBERED.fullmatch(name)]
    if usual := [name for name in USUAL_NAMES if name in names]:
        return [folder / usual[0]]
    if not indexes and (tensors or shards):
        _check_series(folder, tensors or shards)
        return [folder / name for name in tensors or shards]
    if len(choices := indexes or pickles) == 1:
        return [folder / choices[0]]
    if choices:
        raise refuse(folder, f"it holds several checkpoints ({', '.join(choices)}). Name one.")
    if gguf := [name for name in names if name.endswith(".gguf")]:
        raise refuse(folder / gguf[0], GGUF)
    if any(name.endswith(".distcp") for name in names):
        raise refuse(folder, "it has no .metadata, so the save that wrote it never finished.")
    raise refuse(
        folder,
        f"it holds no weights, only: {', '.join(names[:12]) or 'nothing'}. Name the folder that "
        "has the safetensors, .bin or .pt files.",
    )


def read_index(path: Path) -> dict[str, list[str]]:
    """The keys that each shard should have, by the shard's name."""
    places = _read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise refuse(path, 'it has no "weight_map" from tensor names to files.')
    shards = defaultdict(list)
    for key, name in places.items():
        shards[name if isinstance(name, str) else ""].append(key)
    if "" in shards:
        raise refuse(path, f"it names no file for {shards[''][0]}.")
    return {inside(path, name): keys for name, keys in shards.items()}


def read_quantization(folder: Path) -> dict[str, Any]:
    """The `quantization_config` of the model in `folder`, or of its language model."""
    config = _read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    found = (part.get("quantization_config") or part.get("compression_config") for part in parts)
    return next((each for each in found if isinstance(each, dict)), {})


def _read_json(path: Path) -> dict[str, Any]:
    with File(path).open() as stream:
        text = stream.readall()
    try:
        found = json.loads(text, object_pairs_hook=partial(unique_keys, allow_equal=True))
    except (ValueError, RecursionError) as error:
        raise refuse(path, f"it is not valid JSON ({error}).") from error
    return found if isinstance(found, dict) else {}


def inside(index: Path, name: str) -> str:
    """Judged by the name alone, since the Hub's cache links each file to a blob elsewhere."""
    parsed = PureWindowsPath(name)  # it knows both systems' separators and roots
    if parsed.anchor or ".." in parsed.parts or "\0" in name:
        raise refuse(index, f"it points outside its folder, to {name!r}.")
    return name


def _check_series(folder: Path, names: list[str]) -> None:
    """Without an index, only the files' numbers can show that one is missing."""
    series = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], len(match[2]), match[3], match[4]].add(int(match[2]))
    for (stem, width, total, ending), numbers in series.items():
        if len(numbers) < int(total):
            absent = next(n for n in range(1, int(total) + 1) if n not in numbers)
            name = f"{stem}-{absent:0{width}}-of-{total}{ending}"
            raise refuse(folder, f"the shard {name} is missing.")
