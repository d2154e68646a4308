"""A checkpoint may store a tied weight under several names, but only with the same values."""

import torch

from paraminit import tape
from paraminit._compat import torch_ops
from paraminit.fill.loading.matching import Found
from paraminit.weights.boxes import relative, steps
from paraminit.weights.checkpoint import refuse
from paraminit.weights.codes import read_box
from paraminit.weights.files import FileTensor
from paraminit.weights.identity import Derived, read_sample


def tied(label: str, first: Found, second: Found, dtype: torch.dtype) -> Found:
    """`first`, which is compared with `second`, as values of `dtype`, wherever it is read."""
    if _is_one_tensor(first.source, second.source):
        return first
    source = _Compared(label, first, second, dtype)
    read_sample(source.shape, dtype, source.read)  # most differences show before any other read
    return first._replace(source=source)


def _is_one_tensor(one: tape.Source, other: tape.Source) -> bool:
    if isinstance(one, tape.Recording) and isinstance(other, tape.Recording):
        return one.ref == other.ref
    return one is other or (isinstance(one, FileTensor) and one.has_place_of(other))


class _Compared(Derived):
    """Each rank compares its own part, so together they compare all and none reads it whole."""

    def __init__(self, label: str, first: Found, second: Found, dtype: torch.dtype) -> None:
        super().__init__(first.source, second.source)
        self.shape, self.dtype = first.source.shape, dtype
        self._checkpoint, self._keys = label, (second.keys[0], first.keys[0])

    def read(self, region: tape.Region, out: torch.Tensor) -> None:
        for box in steps(region):
            with torch_ops.plain_torch():
                if self.parts[1].shape != self.shape:
                    raise self._differ()
                one, other = (read_box(part, box, self.dtype) for part in self.parts)
                if not torch.equal(*(t.flatten().view(torch.uint8) for t in (one, other))):
                    raise self._differ()
                out[relative(box, region)].copy_(one)

    def _differ(self) -> Exception:
        first, second = self._keys
        return refuse(
            self._checkpoint,
            f"{first} and {second} are one tied weight in the model, but hold different values. "
            "Build the model untied (in transformers, tie_word_embeddings=False, or let "
            "from_pretrained decide inside the block). If the tie is right and one of them is "
            f"stale, drop that one, as with rename={{{second!r}: None}}.",
        )
