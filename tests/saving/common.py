import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.oracle import ENCODER


def read(folder):
    """Every file's contents by its name. Model cards are left out."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    readers = {".safetensors": load_file, ".json": lambda path: json.loads(path.read_text())}
    return {
        str(path.relative_to(folder)): readers.get(path.suffix, Path.read_bytes)(path)
        for path in files
        if path.name != "README.md"
    }


def assert_same_folder(folder, expected):
    ours, theirs = read(folder), read(expected)
    assert list(ours) == list(theirs)
    for name, contents in theirs.items():
        if name.endswith(".safetensors"):
            torch.testing.assert_close(ours[name], contents, rtol=0, atol=0, equal_nan=True)
        else:
            assert _unordered(ours[name]) == _unordered(contents), name


def _unordered(config):
    """PEFT writes a set as a list."""
    if isinstance(config, dict) and isinstance(config.get("target_modules"), list):
        return config | {"target_modules": sorted(config["target_modules"])}
    return config


def mixtral():
    sizes = {"vocab_size": 67, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**ENCODER, **sizes))
