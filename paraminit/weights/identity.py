"""What tells one checkpoint's tensor from another's without reading it: never a path.

It is the tensor's shape, its dtype and a few of its values, and the Hub commit where one is known.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from paraminit._compat import torch_ops
from paraminit.tape import Source
from paraminit.weights.boxes import boxes_of_range, shape_of

# Elements in each of a tensor's three samples. Its end shares a page of the file with the start of
# the next tensor, so the samples cost two pages for each tensor.
SAMPLE = 32


class Identity(NamedTuple):
    digest: bytes
    commits: tuple[str, ...]

    def differs_from(self, other: "Identity") -> bool:
        """A copy outside the Hub's cache has no commit, and may be of any."""
        both_known = self.commits and other.commits
        return self.digest != other.digest or bool(both_known and self.commits != other.commits)


class Derived:
    """A source that is computed from `parts`, and takes its identity and its label from them."""

    def __init__(self, *parts: Source) -> None:
        self.parts, self.label = parts, getattr(parts[0], "label", "converted")
        if any(hasattr(part, "ref") or hasattr(part, "inputs") for part in parts):
            self.inputs = parts  # the tape must know of recordings; others may go to any thread


def identify(sources: Iterable[Source]) -> Identity:
    digest, commits = hashlib.blake2b(digest_size=16), set()
    for source in _stored(sources):
        digest.update(repr((tuple(source.shape), source.dtype)).encode() + sample(source))
        commits.add(getattr(source, "commit", None))
    return Identity(digest.digest(), tuple(sorted(filter(None, commits))))


def sampled_ranges(numel: int) -> list[range]:
    """Of the flattened tensor: its start, its middle, and its end, where new tokens go."""
    if numel <= 3 * SAMPLE:
        return [range(numel)]
    return [range(start, start + SAMPLE) for start in (0, numel // 2, numel - SAMPLE)]


def sample(source: Source) -> bytes:
    """The same for equal tensors in any format. A source may have a quicker `sample` of its own."""
    return source.sample() if hasattr(source, "sample") else read_sample(source)


def read_sample(source: Source) -> bytes:
    parts = []
    with torch_ops.plain_torch():
        for span in sampled_ranges(source.shape.numel()):
            for box in boxes_of_range(source.shape, span.start, span.stop):
                values = torch.empty(shape_of(box), dtype=source.dtype, device="cpu")
                source.read(box, values)
                parts.append(values.flatten().view(torch.uint8).numpy().tobytes())
    return b"".join(parts)


def _stored(sources: Iterable[Source]) -> Iterator[Source]:
    """The tensors in files or in memory that `sources` are made from. The tape has the rest."""
    for source in sources:
        if parts := getattr(source, "parts", None) or getattr(source, "inputs", None):
            yield from _stored(parts)
        elif hasattr(source, "label"):
            yield source
