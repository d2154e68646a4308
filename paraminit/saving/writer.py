"""`save`, and the transaction that it shares with `paraminit convert`."""

import contextlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, tape
from paraminit.errors import RankMismatchError
from paraminit.fill.progress import Progress
from paraminit.managed import laziness
from paraminit.ranks import launcher, peers
from paraminit.saving import files, staging
from paraminit.saving.contents import Contents, contents_of
from paraminit.saving.held import check_dense
from paraminit.saving.shares import CHUNK_BYTES, Shares
from paraminit.saving.stand_in import StandIn
from paraminit.sizes import parse_size
from paraminit.weights.boxes import whole

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_WAITING_SECONDS = 60
logger = logging.getLogger("paraminit")


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write the folder that `save_pretrained` would for the whole model. Call it on all ranks.

    Each rank writes its own part into the files, and nothing is gathered. A lazy model is streamed,
    and stays lazy. If the call fails on any rank, all raise and an earlier save is as it was.

    Args:
        model: Sharded, wrapped or neither; or this rank's pipeline stage. A PEFT model gives its
            adapters, and a plain module its state dict.
        folder: On a file system that all ranks share. Its other files are kept.
        dtype: What floating tensors are cast to; by default each keeps its own.
        max_shard_size: The most that one file holds, unless a single tensor is larger.
    """

    def describe() -> tuple[Contents, StandIn]:
        laziness.check_model("save", model)
        if dtype not in (None, *DTYPES):
            raise ValueError(f"dtype={dtype!r} is not one of {', '.join(map(str, DTYPES))}.")
        engines.reshard(model.modules())  # gathered copies may be in the dtype of mixed precision
        stand_in = StandIn(model, dtype)
        return contents_of(stand_in.model), stand_in

    write_folder(describe, folder, max_shard_size)


@torch.no_grad()
def write_folder(
    describe: Callable[[], tuple[Contents, StandIn | None]],
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
) -> None:
    ranks = peers.Peers([peers.world()] if dist.is_initialized() else [])
    is_first = not ranks or dist.get_rank() == 0
    name = None
    with contextlib.ExitStack() as cleanup:
        with _saying_why_it_waits(), ranks.together():
            path, limit = _resolved(folder), parse_size(max_shard_size)
            contents, stand_in = describe()
            shares = Shares(stand_in, _listing(contents), ranks)
            if is_first:
                name = staging.begin(path)
                cleanup.callback(shutil.rmtree, path.parent / name, ignore_errors=True)
        name = ranks.first_object(name)
        shares.agree()
        with ranks.together():
            shards = files.split_into_shards(shares.listing, limit)
            assert name is not None
            side = staging.find(path, name)
            if is_first:
                contents.write_configs(side)
                files.write_indexes(side, shards, contents.metadata or {})
                for shard in shards:
                    shard.create(side)
        with ranks.together():
            written = _write_own_parts(side, shards, contents, shares)
        total = int(ranks.reduce(torch.tensor([written], device="cpu"), dist.ReduceOp.SUM))
        with _same_working_directory(), ranks.together():
            if total != (size := sum(shard.nbytes for shard in shards)):
                raise RankMismatchError(
                    f"The ranks' shards come to {total} bytes, and the model has {size}. Tensors "
                    "of one name must be sharded in the same way on every rank that has them."
                )
            if is_first:
                staging.commit(side, path, shares.listing)


def _resolved(folder: str | os.PathLike[str]) -> Path:
    if not os.fspath(folder):
        raise ValueError("folder='' names no folder. For the working directory, pass '.'.")
    return Path(folder).expanduser().resolve()


def _listing(contents: Contents) -> dict[str, dict[str, tuple[tuple[int, ...], torch.dtype]]]:
    return {
        stem: {
            key: (tuple((t if tape.is_pending(t) else check_dense(key, t)).shape), t.dtype)
            for key, t in state.items()
        }
        for stem, state in contents.weights.items()
    }


def _write_own_parts(
    folder: Path, shards: list[files.Shard], contents: Contents, shares: Shares
) -> int:
    """Returns the number of bytes."""
    written = 0
    buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    progress = Progress("Saving", sum(shard.nbytes for shard in shards))
    with progress, tape.replaying(launcher.default_threads()):
        for shard in shards:
            state = contents.weights.get(shard.stem, {})
            with shard.opened(folder) as descriptor:
                for key in (key for key in shard.starts if key in state and state[key].numel()):
                    flat = state[key].detach().contiguous().view(-1)
                    for view in shares.chunks(shard.stem, key, flat):
                        part = view.on(flat)
                        values = buffer.view(flat.dtype)[: view.numel].view(view.shape)
                        if tape.is_pending(part):
                            tape.recording(part).read(whole(view.shape), values)
                        else:
                            values.copy_(part)
                        files.write(descriptor, shard.starts[key], view, values)
                        written += values.nbytes
                    progress.advance(flat.numel() * flat.element_size())
    return written


@contextlib.contextmanager
def _saying_why_it_waits() -> Iterator[None]:
    """Scripts are used to calling `save_pretrained` on rank 0 alone."""
    message = "paraminit.save() is waiting for other ranks. It must be called on every rank."
    timer = threading.Timer(_WAITING_SECONDS, logger.warning, [message])
    if dist.is_initialized():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _same_working_directory() -> Iterator[None]:
    """A process that stands in the old folder would be left in a deleted one."""
    here = os.getcwd()
    yield
    os.chdir(here)
