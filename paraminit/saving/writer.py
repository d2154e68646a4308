"""`save`, and the steps that it shares with `paraminit convert`."""

import contextlib
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, tape
from paraminit.base import interrupts
from paraminit.base.sizes import parse_size
from paraminit.errors import RankMismatchError
from paraminit.managed import laziness
from paraminit.ranks import launcher
from paraminit.ranks.peers import Peers, world
from paraminit.resuming import own_format
from paraminit.saving import casting, streaming
from paraminit.saving.adapter_layers import layers_are_gone
from paraminit.saving.agreement import Agreement
from paraminit.saving.contents import Contents, contents_of
from paraminit.saving.files import TensorFile, indexes_of, split_into_files
from paraminit.saving.optimizer import with_optimizer
from paraminit.saving.shares import Share
from paraminit.saving.stand_in import StandIn
from paraminit.saving.transaction import Destination, Transaction, staged

_WAITING_SECONDS = 60
logger = logging.getLogger("paraminit")


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Write the folder that `save_pretrained` would for the whole model. Call it on all ranks.

    Each file has one writer, to which the other ranks send their parts in small chunks. A lazy
    model is streamed, and stays lazy. If the call fails on any rank, all ranks raise, and an
    earlier save is as it was.

    Args:
        model: Sharded, wrapped or neither; or this rank's pipeline stage. A PEFT model gives its
            adapters, and a plain module its state dict.
        folder: As rank 0 sees it. Its other files are kept.
        dtype: What floating tensors are cast to, except those that the model keeps in float32.
            By default each keeps its own.
        max_shard_size: The most that one file holds, unless a single tensor is larger.
        optimizer: Its state is written beside the weights, for `load` to resume on any layout.
            Without it, the state that an earlier save left in the folder is removed.
    """

    def describe() -> Contents:
        laziness.check_model("save", model)
        if dtype not in (None, *casting.DTYPES):
            raise ValueError(
                f"dtype={dtype!r} is not one of {', '.join(map(str, casting.DTYPES))}."
            )
        engines.reshard(model.modules())  # gathered copies may be in the dtype of mixed precision
        with engines.Unmodified(model).shown():
            stand_in = StandIn(model, dtype)
        contents = contents_of(stand_in.model)
        contents = contents._replace(stored=stand_in.stored, outdated=own_format.files_in)
        return contents if optimizer is None else with_optimizer(contents, model, optimizer)

    given = None if optimizer is None else "given"
    write_folder(describe, folder, max_shard_size, {"dtype": dtype, "optimizer": given})


@interrupts.handlers_postponed()
@torch.inference_mode(False)
@torch.no_grad()
def write_folder(
    describe: Callable[[], Contents],
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    arguments: Mapping[str, object] | None = None,
) -> None:
    """Write what `describe` gives, all of it or nothing. `arguments` must be equal on all ranks."""
    peers = Peers([world()] if dist.is_initialized() else [])
    is_first = not peers or dist.get_rank() == 0
    # After a failure, the ranks meet once more at the end of `together`. So all writers have closed
    # their files before `folder_held` deletes them.
    with contextlib.ExitStack() as folder_held, peers.together() as ballot, _replaying():
        with _saying_why_it_waits(), peers.together():
            given, limit = _expanded(folder), parse_size(max_shard_size)
            contents = describe()
            agreement = Agreement(contents, peers)
        with peers.collectives(ballot):
            agreement.reach({"max_shard_size": limit, **(arguments or {})})
            contents = contents.complete(peers) if contents.complete else contents

        for stem, adapter in contents.adapters.items():
            if not agreement.listing[stem]:
                raise layers_are_gone(adapter, "on any rank")

        files = split_into_files(agreement.listing, limit, contents.header)
        transaction = destination = None
        if is_first:
            companions = _companions(contents) | indexes_of(files, agreement.metadata)
            stage = folder_held.enter_context(staged(given.resolve()))
            outdated = contents.outdated(stage.folder)
            transaction = Transaction(stage, list(agreement.listing), files, companions, outdated)
            destination = transaction.begin()
        with peers.collectives(ballot):
            destination = peers.first_object(destination)
        assert destination is not None

        own = _Standpoint.of(given, destination, agreement.shares)
        with peers.collectives(ballot):
            waves = _plan_waves(files, peers.gather(own) if peers else {0: own})
        create = functools.partial(destination.create, own.folder or given)
        streaming.Streams(peers, agreement.supplied_to, create).write(waves)

        if transaction is not None:
            with interrupts.blocked():
                transaction.commit(destination)
                folder_held.close()  # so that no rank returns before the folder is unlocked


def _replaying() -> contextlib.AbstractContextManager[object]:
    return tape.replaying(launcher.default_threads())


def _expanded(folder: str | os.PathLike[str]) -> Path:
    if not os.fspath(folder):
        raise ValueError("folder='' names no folder. For the working directory, pass '.'.")
    return Path(folder).expanduser()


def _companions(contents: Contents) -> dict[str, bytes]:
    """Libraries write these on a local disk, since the folder may not allow what they do."""
    with tempfile.TemporaryDirectory() as name:
        contents.write_configs(root := Path(name))
        paths = (path for path in root.rglob("*") if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


class _Standpoint(NamedTuple):
    """What the choice of writers needs to know of a rank."""

    folder: Path | None
    """Its path to the first rank's folder, if it sees that."""
    names: list[str]
    """The folder as it was given, and as an absolute path."""
    needs_one_file_at_a_time: bool

    @staticmethod
    def of(given: Path, destination: Destination, shares: list[Share]) -> "_Standpoint":
        names = [str(given)]
        with contextlib.suppress(FileNotFoundError):  # the working directory is gone
            names.append(os.path.abspath(given))
        # Turning to another file would push such a tensor's whole result out of replay's cache.
        is_costly = any(held.is_costly_in_parts for share in shares for held in share.made_from)
        return _Standpoint(given.resolve() if destination.is_in(given) else None, names, is_costly)


def _plan_waves(
    files: list[TensorFile], ranks: dict[int, _Standpoint]
) -> list[dict[int, TensorFile]]:
    """The files to write at a time, each by its writer."""
    for rank, own in sorted(ranks.items()):
        if own.folder is None and set(own.names).isdisjoint(ranks[0].names):
            raise RankMismatchError(
                f"folder is {ranks[0].names[0]} on rank 0, but {own.names[0]} on rank {rank}, "
                "which is another folder. Pass the same one on every rank."
            )
    candidates = [rank for rank, own in sorted(ranks.items()) if own.folder or rank == 0]
    writers = streaming.choose_writers(len(files), candidates)
    assigned = [(writers[number % len(writers)], file) for number, file in enumerate(files)]
    step = 1 if any(own.needs_one_file_at_a_time for own in ranks.values()) else len(writers)
    return [dict(assigned[start : start + step]) for start in range(0, len(files), step)]


@contextlib.contextmanager
def _saying_why_it_waits() -> Iterator[None]:
    """Scripts are used to calling `save_pretrained` on rank 0 alone."""
    message = "paraminit.save() is waiting for other ranks. It must be called on every rank."
    timer = threading.Timer(_WAITING_SECONDS, logger.warning, [message])
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
