"""Notice writes to the copies of stored weights that a state_dict holds.

A stock state_dict shares memory with its model, so code may load a model by writing into it. A
stored weight has no memory of that dtype, and its entry is a copy.

- `torch.distributed.checkpoint.load` works that way. While any copy is alive it is wrapped, so that
  it ends by storing the copies that it has filled. All ranks are there, as rounding may need.
- Any other write is lost unless the weight is then loaded, so using or saving it raises.
  Writes through `.data` or NumPy show only in a hash of the copy's bytes. So while a copy is alive,
  it is hashed before each use or save of its weight, and once more when it goes.
- A counted write to a sharded copy raises even if it changed no byte here. It may have on another
  rank, and all ranks must decide alike.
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
from paraminit.base.patches import Patch, SharedPatches
from paraminit.ranks.dtensor import is_dtensor, local
from paraminit.upcasting import sharded
from paraminit.upcasting.stored import Bytes, Format
from paraminit.weights import nesting
from paraminit.weights.hashing import bytes_of, hash_of


class _Watch:
    """Notices the writes to a copy. It holds the copy's memory, to hash it once more at the end."""

    def __init__(self, key: str, format: Format, copy: Tensor) -> None:
        self.key, self._format, self._is_sharded = key, weakref.ref(format), is_dtensor(copy)
        self.memory: torch.UntypedStorage | None = local(copy).untyped_storage()
        self._counters = [torch_tensor.version_counter(each) for each in (copy, local(copy))]
        self.accept()
        self.follow(copy)

    def follow(self, copy: Tensor) -> None:
        """Let go of the memory with this tensor. If others still have it, a later `look` does."""
        users = 1 + torch_tensor.is_view(local(copy))
        weakref.finalize(local(copy), self._let_go, users).atexit = False  # type: ignore[misc]

    def accept(self) -> None:
        self._seen, self._hash, self.is_written = self._versions(), self._hash_now(), False

    def look(self) -> None:
        self._let_go(users=0)
        self._compare()

    def _compare(self) -> None:
        now, is_counted = self._hash_now(), self._versions() != self._seen
        self._seen = self._versions()
        if is_counted and (self._is_sharded or now is None):
            self.is_written = True
        elif now is not None and self._hash is not None:
            with torch_ops.plain_torch():
                self.is_written |= not torch.equal(now, self._hash)

    def _hash_now(self) -> Tensor | None:
        """None once the memory is gone. Offloading code frees it by resizing it to nothing."""
        if (memory := self.memory) is None or not memory.nbytes():
            return None
        with torch_ops.plain_torch():
            return hash_of(bytes_of(memory))

    def _let_go(self, users: int) -> None:
        """Unless the memory has more `users` than these, which are going."""
        if (memory := self.memory) is not None and torch_tensor.users_of(memory) <= users:
            self._compare()
            self.memory = self._hash = None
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
    copy = sharded.wrap(values, stored.codes, format.shape)
    _watches[format] = [*_of_interest(format), _Watch(key, format, copy)]
    format.on_load = accept_writes
    with torch_ops.plain_torch():  # autograd could not save a tensor from inference mode
        format.ticket, _by_ticket[id(format)] = torch.tensor(id(format), device="cpu"), format
    return copy


def alias_of_last(format: Format, copy: Tensor) -> Tensor:
    """For another name of a tied weight, whose newest copy is `copy`."""
    alias = copy.detach()
    for watch in _watches.get(format, ())[-1:]:
        if not tape.is_pending(local(alias)) and watch.memory is local(alias).untyped_storage():
            watch.follow(alias)
    return alias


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
    for each in (watches := _watches.get(format, ())):
        each.look()
    if written := next((each for each in watches if each.is_written), None):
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
        format.ticket = format.on_load = None


def _of_interest(format: Format) -> list[_Watch]:
    watches = _watches.get(format, ())
    return [each for each in watches if each.memory is not None or each.is_written]


def _wrap_loader() -> Iterator[Patch]:
    owner = torch_dist.dcp_loader()
    stock = getattr(owner, torch_dist.DCP_LOAD)

    @functools.wraps(stock)
    def load(state_dict: dict[str, Any], *args: Any, **options: Any) -> None:
        stock(state_dict, *args, **options)
        # In one order on all ranks.
        for _, value in sorted(nesting.leaves(state_dict).items(), key=lambda item: item[0]):
            if isinstance(value, Tensor) and value in _stores:
                _stores[value](value)

    yield Patch(owner, torch_dist.DCP_LOAD, load)


_wrapped_loader = SharedPatches(_wrap_loader)
