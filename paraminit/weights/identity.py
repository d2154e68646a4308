"""Tell checkpoint tensors apart cheaply, so that ranks can check that they load the same weights.

A tensor's identity is its shape, its dtype and a sample of its values, and the Hub commit where
that is known. A path is never part of it. Equal identities do not prove equal values:
`fill/copies.py` does that.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paraminit._compat import torch_ops
from paraminit.base.boxes import Region, boxes_of_range, shape_of
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.tape.replay import readers

# A sample takes this many elements from each of three ranges. A tensor's end shares a page of the
# file with the start of the next tensor, so a sample costs two pages for each tensor.
SAMPLE = 32
_sampled_ahead = WeakIdKeyDictionary()


class Identity(NamedTuple):
    """A digest of some tensors' shapes, dtypes and samples, and the Hub commits of their files."""

    digest: bytes
    commits: tuple[str, ...]


class CheckpointTensor(Source):
    """A tensor in a file or in the caller's state dict. Ranks compare its identity."""

    label: str
    commit: str | None = None
    """The Hub commit that its file comes from."""

    def sample(self) -> bytes:
        """Return a few values as bytes. Equal tensors have equal samples, in any format."""
        return read_sample(self.shape, self.dtype, self.read)


class Derived(Source):
    """A source that is computed from `inputs`, and takes its label from the first."""

    label: str

    def __init__(self, *inputs: Source) -> None:
        self.inputs, self.label = inputs, inputs[0].label or "converted"


def identify(sources: Iterable[Source], also: Identity | None = None) -> Identity | None:
    """Return one identity for the checkpoint tensors behind `sources`, merged with `also`.

    Return None if there are no such tensors and `also` is None.
    """
    digests, commits = ([also.digest], {*also.commits}) if also else ([], set())
    for source in checkpoint_tensors(sources):
        digests.append(repr((tuple(source.shape), source.dtype)).encode() + sample(source))
        commits.add(source.commit or "")
    digest = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
    return Identity(digest, tuple(sorted(commits - {""}))) if digests else None


def sampled_ranges(numel: int) -> list[range]:
    """Return a sample's flat ranges: the start, the middle, and the end, where new tokens go."""
    if numel <= 3 * SAMPLE:
        return [range(numel)]
    return [range(start, start + SAMPLE) for start in (0, numel // 2, numel - SAMPLE)]


def sample(source: Source) -> bytes:
    """Return the sample of any source, from the cache of `sample_ahead` if it is there."""
    if source in _sampled_ahead:
        return _sampled_ahead[source]
    if isinstance(source, CheckpointTensor):
        return source.sample()
    return read_sample(source.shape, source.dtype, source.read)


def sample_ahead(sources: Iterable[Source]) -> None:
    """On slow storage, read in parallel the samples that `identify` will ask for one by one."""
    if readers.has_slow_files():
        tensors = dict.fromkeys(checkpoint_tensors(sources))
        with ThreadPoolExecutor(readers.READERS, "paraminit-read") as pool:
            _sampled_ahead.update(zip(tensors, list(pool.map(sample, tensors)), strict=True))


def read_sample(
    shape: torch.Size, dtype: torch.dtype, read: Callable[[Region, torch.Tensor], None]
) -> bytes:
    """Take the sample of a tensor of `shape` through its function `read`, as bytes of `dtype`."""
    parts = []
    with torch_ops.plain_torch():
        for span in sampled_ranges(shape.numel()):
            for box in boxes_of_range(shape, span.start, span.stop):
                read(box, values := torch.empty(shape_of(box), dtype=dtype, device="cpu"))
                parts.append(as_bytes(values.contiguous()).numpy().tobytes())
    return b"".join(parts)


def checkpoint_tensors(sources: Iterable[Source]) -> Iterator[CheckpointTensor]:
    """Yield the checkpoint tensors that `sources` are made from, by following their `inputs`.

    This does not look into the tape's recordings. `sources_in` does that.
    """
    for source in sources:
        if isinstance(source, CheckpointTensor):
            yield source
        else:
            yield from checkpoint_tensors(source.inputs)
