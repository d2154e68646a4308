"""The wrappers for Lightning's Trainer and Fabric.

Most strategies need only the wrappers of their engine, in pytorch.py and deepspeed.py.
"""

from typing import Any

from torch import nn

from paraminit._compat import targets
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import EnableState, Stock, around


@around(*targets.LIGHTNING_SETUP)
def _setup(stock: Stock, strategy: Any, *args: Any, **kwargs: Any) -> None:
    """Fills what `configure_model` has not given to FSDP2, such as tensor-parallel layers."""
    handover.fill_the_rest(strategy.model)
    stock(strategy, *args, **kwargs)
    handover.announce(strategy.model, handover.world())


@around(*targets.FABRIC_SETUP)
def _setup_module(stock: Stock, *args: Any, **kwargs: Any) -> nn.Module:
    """Fills what `parallelize_fn` has not given to FSDP2, such as tensor-parallel layers."""
    model = stock(*args, **kwargs)
    handover.fill_the_rest(model)
    handover.announce(model, handover.world())
    return model


@around(*targets.LIGHTNING_SYNC)
def _sync(stock: Stock, model: nn.Module) -> None:
    """Fills a model that is only evaluated, which DDP does not wrap."""
    handover.fill_whole(model, "Lightning does not shard it")
    stock(model)


@around(*targets.LIGHTNING_COMMANDS)
def _command(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Under `paraminit run`, starts the other ranks under it too."""
    result = stock(*args, **kwargs)
    # The function for Hydra returns the command together with a working directory.
    command = result[0] if isinstance(result, tuple) else result
    command[1:1] = EnableState.command
    return result
