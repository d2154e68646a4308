"""Detect writes to the copies of stored weights in a state dict.

A stock state dict shares memory with its model, so code may load a model by writing into it. A
stored weight has no memory of the compute dtype, so its entry is a copy.

- `torch.distributed.checkpoint.load` loads by writing. While any copy is alive, that function is
  wrapped to store the copies that it has filled. All ranks are in it, so finding the scales may
  use collectives.
- Any other write is lost unless the weight is then loaded, so using or saving the weight raises.
  Writes through `.data` or NumPy show only in a hash of the copy's bytes. So a live copy is hashed
  before each use or save of its weight, and once more when it is freed.
- If a sharded copy's version counter has changed, that raises even if no byte changed on this rank.
  Bytes may have changed on another rank, and all ranks must decide alike.
- Compiled code cannot run this check itself. While a weight has watched copies, its format has a
  `ticket`, which makes the compiler add the operator `checked_codes` to run the check.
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
    """Detects writes to one copy. It keeps the copy's memory, to hash it a last time at the end."""

    def __init__(self, key: str, format: Format, copy: Tensor) -> None:
        self.key, self._format, self._is_sharded = key, weakref.ref(format), is_dtensor(copy)
        self.memory: torch.UntypedStorage | None = local(copy).untyped_storage()
        self._counters = [torch_tensor.version_counter(tensor) for tensor in (copy, local(copy))]
        self.accept()
        self.follow(copy)

    def follow(self, copy: Tensor) -> None:
        """Release the memory when `copy` is freed, or in a later `look` if others use it."""
        users = 1 + torch_tensor.is_view(local(copy))
        weakref.finalize(local(copy), self._release, users).atexit = False  # type: ignore[misc]

    def accept(self) -> None:
        """Take the copy's present contents as unwritten."""
        self._seen, self._hash, self.is_written = self._versions(), self._hash_now(), False

    def look(self) -> None:
        """Update `is_written`, and release the memory if nothing else uses it."""
        self._release(users=0)
        self._compare()

    def _compare(self) -> None:
        now, has_new_version = self._hash_now(), self._versions() != self._seen
        self._seen = self._versions()
        if has_new_version and (self._is_sharded or now is None):
            self.is_written = True
        elif now is not None and self._hash is not None:
            with torch_ops.plain_torch():
                self.is_written |= not torch.equal(now, self._hash)

    def _hash_now(self) -> Tensor | None:
        """Hash the memory, or return None if it is gone. Offloading code resizes it to nothing."""
        if (memory := self.memory) is None or not memory.nbytes():
            return None
        with torch_ops.plain_torch():
            return hash_of(bytes_of(memory))

    def _release(self, users: int) -> None:
        """Compare a last time and release the memory, unless it has more than `users` users.

        `users` counts the tensors that are being freed now.
        """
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
    """Return the weight's values for the state dict entry `key`, and watch them for writes."""
    format, values = stored.format, stored.decode_local(stored.compute)
    if tape.is_recording() or type(values) is not Tensor or values.is_meta:
        return sharded.wrap(values, stored.codes, format.shape)
    copy = sharded.wrap(values, stored.codes, format.shape)
    _watches[format] = [*_active_watches(format), _Watch(key, format, copy)]
    format.on_load = accept_writes
    with torch_ops.plain_torch():  # Autograd could not save a tensor made in inference mode.
        format.ticket, _by_ticket[id(format)] = torch.tensor(id(format), device="cpu"), format
    return copy


def alias_of_last(format: Format, copy: Tensor) -> Tensor:
    """Return an alias of `copy`, a tied weight's newest copy, for another of its names."""
    alias = copy.detach()
    for watch in _watches.get(format, ())[-1:]:
        if not tape.is_pending(local(alias)) and watch.memory is local(alias).untyped_storage():
            watch.follow(alias)
    return alias


def store_after_dcp_load(copy: Tensor, store: Callable[[Tensor], None]) -> None:
    """Have `torch.distributed.checkpoint.load` call `store(copy)` after it fills `copy`."""
    _stores[copy] = store
    if torch_dist.dcp_loader():
        _wrapped_loader.__enter__()
        weakref.finalize(copy, _wrapped_loader.__exit__).atexit = False  # type: ignore[misc]


def accept_writes(format: Format) -> None:
    """Forget earlier writes to the weight's copies. They are not lost if it is being loaded."""
    for watch in _watches.get(format, ()):
        watch.accept()
    _forget_if_done(format)


def check_no_write_is_lost(format: Format) -> None:
    """Raise, once, if a copy of the weight was written to and not loaded back."""
    watches = _watches.get(format, ())
    for watch in watches:
        watch.look()
    if written := next((watch for watch in watches if watch.is_written), None):
        accept_writes(format)
        raise RuntimeError(
            f"{written.key} was changed in a state_dict, which holds only a copy of a weight in "
            "low-precision storage, so the model still has the old values. Pass that state_dict "
            "to load_state_dict. To leave the model as it is, change a clone of the tensor."
        )


@torch.library.custom_op("paraminit::checked_codes", mutates_args=())
def checked_codes(codes: Tensor, ticket: Tensor) -> Tensor:
    """Run `check_no_write_is_lost` in a compiled graph.

    It returns a clone of the codes, because a graph drops operators whose result is unused.
    """
    if (format := _by_ticket.get(int(ticket))) is not None:
        check_no_write_is_lost(format)
    return codes.clone()


checked_codes.register_fake(lambda codes, ticket: torch.empty_like(codes))


def _forget_if_done(format: Format) -> None:
    if not _active_watches(format):
        _watches.pop(format, None)
        format.ticket = format.on_load = None


def _active_watches(format: Format) -> list[_Watch]:
    """Return the watches whose copy is still alive or was written to."""
    watches = _watches.get(format, ())
    return [watch for watch in watches if watch.memory is not None or watch.is_written]


def _wrap_loader() -> Iterator[Patch]:
    owner = torch_dist.dcp_loader()
    stock = getattr(owner, torch_dist.DCP_LOAD)

    @functools.wraps(stock)
    def load(state_dict: dict[str, Any], *args: Any, **options: Any) -> None:
        stock(state_dict, *args, **options)
        # Storing may use collectives, so all ranks go in the same order.
        for _, value in sorted(nesting.leaves(state_dict).items(), key=lambda item: item[0]):
            if isinstance(value, Tensor) and value in _stores:
                _stores[value](value)

    yield Patch(owner, torch_dist.DCP_LOAD, load)


_wrapped_loader = SharedPatches(_wrap_loader)
