"""`shard_fsdp1`: FSDP1 around a lazy model."""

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
    """Wrap `model` and its blocks in `FullyShardedDataParallel`, and fill this rank's shards.

    Use the wrapper that is returned; no `materialize` is needed. If the call fails, on any rank,
    it raises on all and the model is as it was.

    Args:
        model: A lazy or a real model. Create its optimizer afterwards.
        blocks: The units that are gathered together; by default, the model's repeated ones.
        **options: Those of `FullyShardedDataParallel`, and those of `materialize` that do not
            choose an engine or a device, such as `weights`, `threads` and `strict`.
    """
    own = {field.name for field in dataclasses.fields(Options)}
    with peers.failing_together(lambda: groups_that_wait(options)):
        how = Options(**{name: options.pop(name) for name in own & set(options)})
        return wrap(model, blocks, options, functools.partial(fill, [model], how))
