"""Notice writes to the copies of stored weights that a state_dict holds.

A stock state_dict shares memory with its model, so code may load a model by writing into it. A
stored weight has no memory of that dtype, and its entry is a copy.

- `torch.distributed.checkpoint.load` works that way. While any copy is alive it is wrapped, so that
  it ends by storing the copies that it has filled. All ranks are there, as rounding may need.
- Any other write is lost unless `load_state_dict` follows. So the next use of the weight raises,
  and so does saving it. Most writes show in the copy's version counter, on all ranks alike. Those
  through `.data` or NumPy show only in its bytes, which are hashed at each use while the copy is
  alive, and once more when it goes.
- Compiled code cannot run that check itself. While a weight has such copies it has a ticket, which
  makes the compiler add an operator that does.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import torch_dist, torch_ops, torch_tensor
from paraminit.ranks.dtensor import local
from paraminit.upcasting import sharded
from paraminit.upcasting.stored import Bytes, Format
from paraminit.weights import nesting
from paraminit.weights.hashing import bytes_of, hash_of


class _Watch:
    """Notices the writes to a copy. It lets go of the `memory` when the copy's last view goes."""

    _has_other_bytes: bool
    _hash: Tensor

    def __init__(
        self, key: str, format: Format, copy: Tensor, memory: torch.UntypedStorage
    ) -> None:
        self.key, self._format = key, weakref.ref(format)
        self._memory: torch.UntypedStorage | None = memory
        self._counters = [torch_tensor.version_counter(each) for each in (copy, local(copy))]
        self.accept()
        weakref.finalize(local(copy).untyped_storage(), self._let_go).atexit = False  # type: ignore[misc]

    @property
    def is_alive(self) -> bool:
        return self._memory is not None

    @property
    def is_written(self) -> bool:
        if not self._has_other_bytes and (memory := self._memory) is not None:
            with torch_ops.plain_torch():
                self._has_other_bytes = not torch.equal(hash_of(bytes_of(memory)), self._hash)
        return self._has_other_bytes or self._versions() != self._seen

    def accept(self) -> None:
        self._seen, self._has_other_bytes = self._versions(), False
        if (memory := self._memory) is not None:
            with torch_ops.plain_torch():
                self._hash = hash_of(bytes_of(memory))

    def _let_go(self) -> None:
        self._has_other_bytes, self._memory = self.is_written, None
        del self._hash
        if (format := self._format()) is not None:
            _forget_if_done(format)

    def _versions(self) -> list[int]:
        return list(map(torch_tensor.version, self._counters))


_watches: "weakref.WeakKeyDictionary[Format, list[_Watch]]" = weakref.WeakKeyDictionary()
_by_ticket: "weakref.WeakValueDictionary[int, Format]" = weakref.WeakValueDictionary()
# For each copy, the function that stores its values in the model.
_stores = WeakIdKeyDictionary()


def watched_copy(stored: Bytes, key: str) -> Tensor:
    format, values = stored.format, stored.decode_local(stored.compute)
    if tape.is_recording() or type(values) is not Tensor or values.is_meta:
        return sharded.wrap(values, stored.codes, format.shape)
    # The copy gets a storage of its own on the same memory, which can still be read when that goes.
    memory = values.untyped_storage()
    values = values.new_empty(0).set_(memory[:], 0, values.shape, values.stride())
    copy = sharded.wrap(values, stored.codes, format.shape)
    _watches[format] = [*_of_interest(format), _Watch(key, format, copy, memory)]
    with torch_ops.plain_torch():  # autograd could not save a tensor from inference mode
        format.ticket, _by_ticket[id(format)] = torch.tensor(id(format), device="cpu"), format
    return copy


def store_after_dcp_load(copy: Tensor, store: Callable[[Tensor], None]) -> None:
    _stores[copy] = store
    if torch_dist.dcp_loader():
        _wrapped_loader.__enter__()
        weakref.finalize(copy, _wrapped_loader.__exit__).atexit = False  # type: ignore[misc]


def accept_writes(format: Format) -> None:
    """The weight is being loaded, so earlier writes to its copies are not lost."""
    for each in _watches.get(format, ()):
        each.accept()
    _forget_if_done(format)


def check_no_write_is_lost(format: Format) -> None:
    if written := next((each for each in _watches.get(format, ()) if each.is_written), None):
        accept_writes(format)
        raise RuntimeError(
            f"{written.key} was changed in a state_dict, which holds only a copy of a weight in "
            "low-precision storage, so the model still has the old values. Pass that state_dict "
            "to load_state_dict. To leave the model as it is, change a clone of the tensor."
        )


@torch.library.custom_op("paraminit::checked_codes", mutates_args=())
def checked_codes(codes: Tensor, ticket: Tensor) -> Tensor:
    """`check_no_write_is_lost` in a graph, which keeps only operators whose result is used."""
    if (format := _by_ticket.get(int(ticket))) is not None:
        check_no_write_is_lost(format)
    return codes.clone()


checked_codes.register_fake(lambda codes, ticket: torch.empty_like(codes))


def _forget_if_done(format: Format) -> None:
    if not _of_interest(format):
        _watches.pop(format, None)
        format.ticket = None


def _of_interest(format: Format) -> list[_Watch]:
    watches = _watches.get(format, ())
    return [each for each in watches if each.is_alive or each.is_written]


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
