"""`shard_fsdp1`: wrap a lazy model in FSDP1, and fill its shards."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from torch import nn

from paraminit.engines.fsdp1.wrapping import groups_that_wait, wrap
from paraminit.fill.transaction import Options, fill
from paraminit.modules.selector import Selector
from paraminit.ranks import peers

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel


def shard_fsdp1(
    model: nn.Module, *, blocks: "Selector | None" = None, **options: Any
) -> "FullyShardedDataParallel":
    """Wrap `model` and its `blocks` in `FullyShardedDataParallel`, and fill this rank's shards.

    All ranks must call it. Use the wrapper that is returned; no `materialize` is needed. If the
    call fails on any rank, it raises on all ranks and leaves the model as it was.

    Args:
        model: A lazy or a real model. Create its optimizer afterwards.
        blocks: The modules to wrap as FSDP units; by default, the model's repeated modules.
        **options: The options of `FullyShardedDataParallel`, and those of `materialize` that do
            not choose an engine or a device, such as `weights`, `threads` and `strict`.
    """
    fill_names = {field.name for field in dataclasses.fields(Options)}
    with peers.failing_together(lambda: groups_that_wait(options)):
        fill_options = Options(**{name: options.pop(name) for name in fill_names & set(options)})
        return wrap(model, blocks, options, functools.partial(fill, [model], fill_options))
