"""Decide which tensors go into which safetensors file, and at which offsets."""

import itertools
import json
import math
from collections.abc import Mapping
from posixpath import basename

import torch

from paraminit.saving.contents import ADAPTER
from paraminit.weights.folders import INDEX
from paraminit.weights.safetensors import DTYPES

Form = tuple[tuple[int, ...], torch.dtype]
Listing = dict[str, dict[str, Form]]
"""Each tensor's shape and dtype, by the stem of its file and by its key."""

SUFFIX = ".safetensors"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorFile:
    """The layout of one safetensors file: a `header`, followed by `nbytes` of data.

    `starts` has the offset of each tensor's first byte within the data.
    """

    def __init__(
        self, name: str, stem: str, forms: dict[str, Form], header: Mapping[str, str] | None = None
    ) -> None:
        self.name, self.stem = name, stem
        entries: dict[str, object] = {"__metadata__": {"format": "pt", **(header or {})}}
        self.starts: dict[str, int] = {}
        self.nbytes = 0
        # Wider dtypes come first, which aligns every tensor.
        for key, (shape, dtype) in sorted(forms.items(), key=lambda item: -item[1][1].itemsize):
            if dtype not in _DTYPE_NAMES:
                raise ValueError(f"{key} is {dtype}, which safetensors cannot hold. Cast it first.")
            self.starts[key] = self.nbytes
            self.nbytes += size_of((shape, dtype))
            offsets = [self.starts[key], self.nbytes]
            entries[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text

    @property
    def size(self) -> int:
        return len(self.header) + self.nbytes


def size_of(form: Form) -> int:
    return math.prod(form[0]) * form[1].itemsize


def split_into_files(
    listing: Listing, max_bytes: int, header: Mapping[str, str] | None = None
) -> list[TensorFile]:
    """Split the tensors into shard files of at most `max_bytes`, as the Hub's library does.

    An adapter always gets a single file, because PEFT reads no index.
    """
    try:
        from huggingface_hub import split_state_dict_into_shards_factory as split
    except ImportError as error:
        raise ImportError("save() needs `pip install 'paraminit[weights]'`.") from error
    files = []
    for stem, forms in listing.items():
        limit = 1 << 62 if stem.endswith(ADAPTER) else max_bytes
        pattern = f"{{suffix}}{SUFFIX}"
        sharding = split(
            forms, get_storage_size=size_of, filename_pattern=pattern, max_shard_size=limit
        )
        for ending, keys in (sharding.filename_to_tensors or {SUFFIX: []}).items():
            files.append(TensorFile(stem + ending, stem, {key: forms[key] for key in keys}, header))
    return files


def indexes_of(files: list[TensorFile], metadata: Mapping[str, int]) -> dict[str, bytes]:
    """Return the index file of each stem that has several shard files, by the index's name."""
    indexes = {}
    for stem, group in itertools.groupby(files, lambda file: file.stem):
        if len(shards := list(group)) > 1:
            index = {
                "metadata": {**metadata, "total_size": sum(shard.nbytes for shard in shards)},
                "weight_map": {
                    key: basename(shard.name) for shard in shards for key in shard.starts
                },
            }
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            indexes[f"{stem}{SUFFIX}{INDEX}"] = text.encode()
    return indexes
