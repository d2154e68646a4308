"""Find the weight files of a folder, by the conventions of transformers and diffusers."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from paraminit.base.text import unique_keys
from paraminit.errors import WeightsError
from paraminit.weights.checkpoint import load_error
from paraminit.weights.files import File

INDEX = ".index.json"
# These names are in the order in which `from_pretrained` prefers them.
MODEL_NAMES = [
    name + ending
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for ending in ("", INDEX)
]
ADAPTER_NAMES = ["adapter_model.safetensors", "adapter_model.bin"]
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GGUF = (
    "it is in the GGUF format, which paraminit does not read. Load the model's safetensors "
    "release, or convert it with from_pretrained(gguf_file=...) and save_pretrained."
)
NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")
# The files that `Trainer`, Accelerate, Lightning and verl write beside a model, for resuming.
TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint|dl_state_dict)"
    r"(_\d+)?\.(pt|pth|bin|pkl)|training_args\.bin|trainer_state\.json|meta\.pt"
    r"|(optim|extra_state)_world_size_\d+_rank_\d+\.pt"
)
# Even the index of a model with a million tensors is smaller than this.
_MAX_JSON_BYTES = 256 << 20


def loose_files(names: list[str]) -> list[list[str]]:
    """Group files with unconventional names into possible saves.

    If there are index files, they are the only group. Otherwise each format is a group.
    """
    names = [name for name in names if not (name[0] == "." or TRAINER_STATE.fullmatch(name))]
    if indexes := [name for name in names if name.endswith(".json") and ".index." in name]:
        return [indexes]
    tensors = [name for name in names if name.endswith(".safetensors")]
    pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
    shards = [name for name in pickles if NUMBERED.fullmatch(name)]
    return [group for group in (tensors, shards or pickles) if group]


def check_is_one_save(folder: Path, names: list[str]) -> None:
    """Raise if these files are several checkpoints, or if a numbered shard file is missing.

    Without an index, only the numbers in the names can show that a file is missing.
    """
    are_parts = all(name.endswith(".safetensors") or NUMBERED.fullmatch(name) for name in names)
    if len(names) > 1 and not are_parts:
        raise load_error(folder, f"it holds several checkpoints ({', '.join(names)}). Name one.")
    series = defaultdict(set)
    for match in filter(None, map(NUMBERED.fullmatch, names)):
        series[match[1], len(match[2]), match[3], match[4]].add(int(match[2]))
    for (stem, width, total, ending), numbers in series.items():
        if len(numbers) < int(total):
            absent = next(n for n in range(1, int(total) + 1) if n not in numbers)
            name = f"{stem}-{absent:0{width}}-of-{total}{ending}"
            raise load_error(folder, f"the shard {name} is missing.")


def no_weights(folder: Path, names: list[str]) -> WeightsError:
    """Return the error for a folder in which no save was found, with the likely cause."""
    if gguf := [name for name in names if name.endswith(".gguf")]:
        return load_error(folder / gguf[0], GGUF)
    if any(name.endswith(".distcp") for name in names):
        return load_error(folder, "it has no .metadata, so the save that wrote it never finished.")
    return load_error(
        folder,
        f"it holds no weights, only: {', '.join(names[:12]) or 'nothing'}. Name the folder that "
        "has the safetensors, .bin or .pt files.",
    )


def read_index(path: Path) -> dict[str, list[str]]:
    """Return the keys that each shard file should have, by the file's name."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise load_error(path, 'it has no "weight_map" from tensor names to files.')
    shards = defaultdict(list)
    for key, name in weight_map.items():
        shards[name if isinstance(name, str) else ""].append(key)
    if "" in shards:
        raise load_error(path, f"it names no file for {shards[''][0]}.")
    return {inside(path, name): keys for name, keys in shards.items()}


def read_quantization(folder: Path) -> dict[str, Any]:
    """Return the `quantization_config` of the model in `folder`, or of its language model."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    sections = (part.get("quantization_config") or part.get("compression_config") for part in parts)
    return next((section for section in sections if isinstance(section, dict)), {})


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file has another JSON value."""
    if (file := File(path)).size > _MAX_JSON_BYTES:
        raise load_error(
            path, f"it has {file.size} bytes, which is too many for a config or an index."
        )
    with file.open() as stream:
        text = stream.readall()
    try:
        value = json.loads(text, object_pairs_hook=partial(unique_keys, allow_equal=True))
    except (ValueError, RecursionError) as error:
        raise load_error(path, f"it is not valid JSON ({error}).") from error
    return value if isinstance(value, dict) else {}


def inside(index: Path, name: str) -> str:
    """Return the file `name` that `index` refers to, or raise if it leads out of the folder.

    Links are not resolved, since the Hub's cache links each file to a blob elsewhere.
    """
    parsed = PureWindowsPath(name)  # this class knows the separators and roots of POSIX too
    if parsed.anchor or ".." in parsed.parts or "\0" in name:
        raise load_error(index, f"it points outside its folder, to {name!r}.")
    return name
