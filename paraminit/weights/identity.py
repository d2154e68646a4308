"""What tells one checkpoint's tensor from another's without reading it: never a path.

It is the tensor's shape, its dtype and a few of its values, and the Hub commit where one is known.
Equal identities are no proof of equal values: fill/copies.py has that.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paraminit._compat import torch_ops
from paraminit.base.boxes import Region, boxes_of_range, shape_of
from paraminit.base.source import Source
from paraminit.tape.replay import readers

# Elements in each of a tensor's three samples. Its end shares a page of the file with the start of
# the next tensor, so the samples cost two pages for each tensor.
SAMPLE = 32
_sampled_ahead = WeakIdKeyDictionary()


class Identity(NamedTuple):
    digest: bytes
    commits: tuple[str, ...]


class CheckpointTensor(Source):
    """A tensor in a file or in the caller's state dict. Ranks check that they load the same one."""

    label: str
    commit: str | None = None
    """The Hub commit that its file comes from."""

    def sample(self) -> bytes:
        """A few of its values. Equal tensors have equal samples, in any format."""
        return read_sample(self.shape, self.dtype, self.read)


class Derived(Source):
    """A source that is computed from `inputs`, and takes its label from the first."""

    label: str

    def __init__(self, *inputs: Source) -> None:
        self.inputs, self.label = inputs, inputs[0].label or "converted"


def identify(sources: Iterable[Source], also: Identity | None = None) -> Identity | None:
    """None if no stored tensor is among `sources`."""
    digests, commits = ([also.digest], {*also.commits}) if also else ([], set())
    for source in checkpoint_tensors(sources):
        digests.append(repr((tuple(source.shape), source.dtype)).encode() + sample(source))
        commits.add(source.commit or "")
    digest = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
    return Identity(digest, tuple(sorted(commits - {""}))) if digests else None


def sampled_ranges(numel: int) -> list[range]:
    """Of the flattened tensor: its start, its middle, and its end, where new tokens go."""
    if numel <= 3 * SAMPLE:
        return [range(numel)]
    return [range(start, start + SAMPLE) for start in (0, numel // 2, numel - SAMPLE)]


def sample(source: Source) -> bytes:
    if source in _sampled_ahead:
        return _sampled_ahead[source]
    if isinstance(source, CheckpointTensor):
        return source.sample()
    return read_sample(source.shape, source.dtype, source.read)


def sample_ahead(sources: Iterable[Source]) -> None:
    """On slow storage, take at once the samples that `identify` will ask for one by one."""
    if readers.has_slow_files():
        todo = dict.fromkeys(checkpoint_tensors(sources))
        with ThreadPoolExecutor(readers.READERS, "paraminit-read") as pool:
            _sampled_ahead.update(zip(todo, list(pool.map(sample, todo)), strict=True))


def read_sample(
    shape: torch.Size, dtype: torch.dtype, read: Callable[[Region, torch.Tensor], None]
) -> bytes:
    parts = []
    with torch_ops.plain_torch():
        for span in sampled_ranges(shape.numel()):
            for box in boxes_of_range(shape, span.start, span.stop):
                read(box, values := torch.empty(shape_of(box), dtype=dtype, device="cpu"))
                parts.append(values.flatten().view(torch.uint8).numpy().tobytes())
    return b"".join(parts)


def checkpoint_tensors(sources: Iterable[Source]) -> Iterator[CheckpointTensor]:
    """The tensors in files or in memory that `sources` are made from. The tape has the rest."""
    for source in sources:
        if isinstance(source, CheckpointTensor):
            yield source
        else:
            yield from checkpoint_tensors(source.inputs)
