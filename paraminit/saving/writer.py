"""`save`, and `write_folder`, which it shares with `paraminit convert`.

Each rank describes its tensors, and the ranks check that they hold one model. The first rank then
locks the folder and prepares a staging folder. Writers are chosen among the ranks that see that
folder, and the tensors are streamed to them. Finally the first rank moves the new files in.
"""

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
        model: A model, which may be sharded or wrapped, or this rank's pipeline stage. A PEFT
            model saves its adapters, and a plain module saves its state dict.
        folder: The target folder, as rank 0 sees it. Its other files are kept.
        dtype: The dtype for floating tensors, except those that the model keeps in float32.
            By default each tensor keeps its dtype.
        max_shard_size: The largest size of one file, unless a single tensor is larger.
        optimizer: Its state is written beside the weights, for `load` to resume on any layout.
            Without an optimizer, the state that an earlier save left in the folder is removed.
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

    optimizer_flag = None if optimizer is None else "given"
    write_folder(describe, folder, max_shard_size, {"dtype": dtype, "optimizer": optimizer_flag})


@interrupts.handlers_postponed()
@torch.inference_mode(False)
@torch.no_grad()
def write_folder(
    describe: Callable[[], Contents],
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    arguments: Mapping[str, object] | None = None,
) -> None:
    """Write the contents that `describe` returns, completely or not at all.

    All ranks must call it, with equal `arguments`.
    """
    peers = Peers([world()] if dist.is_initialized() else [])
    is_first = not peers or dist.get_rank() == 0
    # `together` ends with an all-reduce, even after a failure. So all writers have closed their
    # files before `folder_lock` closes and deletes the staging folder.
    with contextlib.ExitStack() as folder_lock, peers.together() as ballot, _replaying():
        with _saying_why_it_waits(), peers.together():
            path, limit = _expanded(folder), parse_size(max_shard_size)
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
            stage = folder_lock.enter_context(staged(path.resolve()))
            outdated = contents.outdated(stage.folder)
            transaction = Transaction(stage, list(agreement.listing), files, companions, outdated)
            destination = transaction.begin()
        with peers.collectives(ballot):
            destination = peers.broadcast_object(destination)
        assert destination is not None

        rank_info = _RankInfo.of(path, destination, agreement.shares)
        with peers.collectives(ballot):
            waves = _plan_waves(files, peers.gather(rank_info) if peers else {0: rank_info})
        create = functools.partial(destination.create, rank_info.folder or path)
        streaming.Streams(peers, agreement.supplied_to, create).write(waves)

        if transaction is not None:
            with interrupts.blocked():
                transaction.commit(destination)
                folder_lock.close()  # so that no rank returns before the folder is unlocked


def _replaying() -> contextlib.AbstractContextManager[object]:
    return tape.replaying(launcher.default_threads())


def _expanded(folder: str | os.PathLike[str]) -> Path:
    if not os.fspath(folder):
        raise ValueError("folder='' names no folder. For the working directory, pass '.'.")
    return Path(folder).expanduser()


def _companions(contents: Contents) -> dict[str, bytes]:
    """Return the bytes of each config file, by its relative path.

    Libraries write these files into a temporary folder, since the target may not support their file
    operations.
    """
    with tempfile.TemporaryDirectory() as name:
        contents.write_configs(root := Path(name))
        paths = (path for path in root.rglob("*") if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


class _RankInfo(NamedTuple):
    """The facts about one rank that decide which ranks write."""

    folder: Path | None
    """This rank's path to the first rank's folder, or None if it cannot see that folder."""
    names: list[str]
    """The folder as it was given, and as an absolute path."""
    needs_one_file_at_a_time: bool

    @staticmethod
    def of(path: Path, destination: Destination, shares: list[Share]) -> "_RankInfo":
        names = [str(path)]
        with contextlib.suppress(FileNotFoundError):  # the working directory is gone
            names.append(os.path.abspath(path))
        # Some lazy shards can only be computed whole, and replay caches the result. Alternating
        # between files would evict that result, and compute it again for each chunk.
        is_costly = any(tensor.is_costly_in_parts for share in shares for tensor in share.made_from)
        return _RankInfo(path.resolve() if destination.is_in(path) else None, names, is_costly)


def _plan_waves(
    files: list[TensorFile], ranks: dict[int, _RankInfo]
) -> list[dict[int, TensorFile]]:
    """Assign a writer to each file, and group the files into waves that are written together."""
    for rank, info in sorted(ranks.items()):
        if info.folder is None and set(info.names).isdisjoint(ranks[0].names):
            raise RankMismatchError(
                f"folder is {ranks[0].names[0]} on rank 0, but {info.names[0]} on rank {rank}, "
                "which is another folder. Pass the same one on every rank."
            )
    candidates = [rank for rank, info in sorted(ranks.items()) if info.folder or rank == 0]
    writers = streaming.choose_writers(len(files), candidates)
    assigned = [(writers[number % len(writers)], file) for number, file in enumerate(files)]
    step = 1 if any(info.needs_one_file_at_a_time for info in ranks.values()) else len(writers)
    return [dict(assigned[start : start + step]) for start in range(0, len(files), step)]


@contextlib.contextmanager
def _saying_why_it_waits() -> Iterator[None]:
    """Log a warning if the `with` block takes long, as it does when a rank has not called `save`.

    Many scripts call `save_pretrained` on rank 0 alone.
    """
    message = "paraminit.save() is waiting for other ranks. It must be called on every rank."
    timer = threading.Timer(_WAITING_SECONDS, logger.warning, [message])
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
