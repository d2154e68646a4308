"""Safetensors files that many ranks fill at once, each at its own offsets."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from paraminit.saving.contents import ADAPTER
from paraminit.saving.shares import Form, Listing
from paraminit.tape.geometry import View
from paraminit.weights.folders import INDEX
from paraminit.weights.safetensors import DTYPES

SUFFIX = ".safetensors"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Shard:
    """One file. `starts` has the byte at which each of its tensors begins."""

    def __init__(self, name: str, stem: str, forms: dict[str, Form]) -> None:
        self.name, self.stem = name, stem
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, self.nbytes = {}, 0
        # Wider dtypes come first, which aligns every tensor.
        for key, (shape, dtype) in sorted(forms.items(), key=lambda item: -item[1][1].itemsize):
            if dtype not in _DTYPE_NAMES:
                raise ValueError(f"{key} is {dtype}, which safetensors cannot hold. Cast it first.")
            starts[key], self.nbytes = self.nbytes, self.nbytes + size_of((shape, dtype))
            offsets = [starts[key], self.nbytes]
            entries[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.starts = {key: len(self._header) + start for key, start in starts.items()}

    def create(self, folder: Path) -> None:
        (path := folder / self.name).parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(self._header)
            file.truncate(len(self._header) + self.nbytes)

    @contextlib.contextmanager
    def opened(self, folder: Path) -> Iterator[int]:
        """A descriptor to write to. When the block ends, what was written is on the disk."""
        descriptor = os.open(folder / self.name, os.O_WRONLY)
        try:
            yield descriptor
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def size_of(form: Form) -> int:
    return math.prod(form[0]) * form[1].itemsize


def split_into_shards(listing: Listing, max_bytes: int) -> list[Shard]:
    try:
        from huggingface_hub import split_state_dict_into_shards_factory as split
    except ImportError as error:
        raise ImportError("save() needs `pip install 'paraminit[weights]'`.") from error
    shards = []
    for stem, forms in listing.items():
        limit = 1 << 62 if stem.endswith(ADAPTER) else max_bytes
        pattern = f"{{suffix}}{SUFFIX}"
        files = split(
            forms, get_storage_size=size_of, filename_pattern=pattern, max_shard_size=limit
        )
        for ending, keys in (files.filename_to_tensors or {SUFFIX: []}).items():
            shards.append(Shard(stem + ending, stem, {key: forms[key] for key in keys}))
    return shards


def write_indexes(folder: Path, shards: list[Shard], metadata: dict[str, int]) -> None:
    for stem, group in itertools.groupby(shards, lambda shard: shard.stem):
        if len(files := list(group)) > 1:
            index = {
                "metadata": {**metadata, "total_size": sum(shard.nbytes for shard in files)},
                "weight_map": {key: shard.name for shard in files for key in shard.starts},
            }
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (folder / f"{stem}{SUFFIX}{INDEX}").write_text(text, encoding="utf-8")


def write(descriptor: int, start: int, view: View, values: torch.Tensor) -> None:
    """Put the contiguous `values` where `view` shows them, in a tensor that begins at `start`."""
    size, data = values.element_size(), values.view(-1).view(torch.uint8).numpy().data
    shape, strides, offset = view
    if strides[-1] != 1:
        shape, strides = (*shape, 1), (*strides, 1)
    run = shape[-1] * size
    steps = (range(0, n * stride, stride) for n, stride in zip(shape[:-1], strides, strict=False))
    for number, corner in enumerate(itertools.product(*steps)):
        rest, position = (
            data[number * run : (number + 1) * run],
            start + (offset + sum(corner)) * size,
        )
        while rest:
            done = os.pwrite(descriptor, rest, position)
            rest, position = rest[done:], position + done
    if view.is_contiguous and hasattr(os, "posix_fadvise"):
        # This starts the write-back, so that the disk works while the next chunk is made.
        os.posix_fadvise(descriptor, start + offset * size, len(data), os.POSIX_FADV_DONTNEED)
