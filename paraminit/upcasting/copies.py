"""Notice writes to the copies of stored weights that a state_dict holds.

A stock state_dict shares memory with its model, so code may load a model by writing into it. A
stored weight has no memory of that dtype, and its entry is a copy.

- `torch.distributed.checkpoint.load` works that way. While any copy is alive it is wrapped, so that
  it ends by storing the copies that it has filled. All ranks are there, as rounding may need.
- Any other write shows in the copy's version counter. Unless `load_state_dict` follows, the next
  use of the weight raises, since it would compute with the old values.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import torch_dist, torch_tensor
from paraminit.ranks.dtensor import local
from paraminit.upcasting.stored import Format
from paraminit.weights import nesting


class _Watch:
    """Counts the writes to a copy, also after it is gone, and keeps none of its memory."""

    def __init__(self, key: str, copy: Tensor) -> None:
        self.key, self.memory = key, weakref.ref(local(copy).untyped_storage())
        self._counters = [torch_tensor.version_counter(each) for each in (copy, local(copy))]
        self._seen = self._versions()

    @property
    def is_written(self) -> bool:
        return self._versions() != self._seen

    def accept(self) -> None:
        self._seen = self._versions()

    def _versions(self) -> list[int]:
        return list(map(torch_tensor.version, self._counters))


_watches: "weakref.WeakKeyDictionary[Format, list[_Watch]]" = weakref.WeakKeyDictionary()
# For each copy, the function that stores its values in the model.
_stores = WeakIdKeyDictionary()


def watch(copy: Tensor, key: str, format: Format, store: Callable[[Tensor], None]) -> None:
    _stores[copy] = store
    if torch_dist.dcp_loader():
        _wrapped_loader.__enter__()
        weakref.finalize(copy, _wrapped_loader.__exit__).atexit = False  # type: ignore[misc]
    if not (tape.is_recording() or isinstance(local(copy), tape.Placeholder)):
        _watches[format] = [*_of_interest(format), _Watch(key, copy)]


def accept_writes(format: Format) -> None:
    """The weight is being loaded, so earlier writes to its copies are not lost."""
    for each in _watches.get(format, ()):
        each.accept()


def check_no_write_is_lost(format: Format) -> None:
    if format not in _watches:
        return
    if not (watches := _of_interest(format)):
        _watches.pop(format, None)
    if written := next((each for each in watches if each.is_written), None):
        accept_writes(format)
        raise RuntimeError(
            f"{written.key} was changed in a state_dict, which holds only a copy of a weight in "
            "low-precision storage, so the model still has the old values. Pass that state_dict "
            "to load_state_dict. To leave the model as it is, change a clone of the tensor."
        )


def _of_interest(format: Format) -> list[_Watch]:
    watches = _watches.get(format, ())
    return [each for each in watches if each.memory() is not None or each.is_written]


def _wrap_loader() -> Iterator[tape.Patch]:
    owner = torch_dist.dcp_loader()
    stock = getattr(owner, torch_dist.DCP_LOAD)

    @functools.wraps(stock)
    def load(state_dict: dict[str, Any], *args: Any, **options: Any) -> None:
        stock(state_dict, *args, **options)
        # In one order on all ranks.
        for _, value in sorted(nesting.leaves(state_dict).items(), key=lambda item: item[0]):
            if isinstance(value, Tensor) and value in _stores:
                _stores[value](value)

    yield tape.Patch(owner, torch_dist.DCP_LOAD, load)


_wrapped_loader = tape.SharedPatches(_wrap_loader)
