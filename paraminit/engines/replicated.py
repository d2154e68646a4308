"""The engines under which every rank holds the whole model."""

from torch import nn

from paraminit.engines.interface import Engine, Fill, Groups, Setup
from paraminit.ranks import launcher, peers


class NoEngine(Engine):
    name = "none"

    def join(self, setup: Setup) -> Groups:
        return []

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        device = None if setup.device is None else launcher.resolve_device(setup.device)
        fill(lambda filler: filler.fill_the_rest(device), [])
        return model


class Ddp(Engine):
    name = "ddp"

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, nn.parallel.DistributedDataParallel)

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        return module.module if isinstance(module, wrappers) else None

    def check(self, model: nn.Module, setup: Setup) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("DDP needs a trainable parameter. For a frozen model, use none.")

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        device = setup.job_device()
        fill(lambda filler: filler.fill_the_rest(device), [peers.world()])
        return nn.parallel.DistributedDataParallel(model, init_sync=False)
