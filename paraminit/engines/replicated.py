"""The engines under which every rank holds the whole model."""

from collections.abc import Hashable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import torch_dist
from paraminit.engines.interface import Engine, Fill, Filler, Groups, Setup
from paraminit.managed.targets import is_placed
from paraminit.ranks import devices, peers


class NoEngine(Engine):
    """A plain model, which this rank fills by itself."""

    name = "none"

    def device(self, model: nn.Module, setup: Setup) -> torch.device | None:
        if setup.device is None and is_placed(model):
            return None
        return devices.use_device(setup.device) if setup.device else setup.job_device()

    def join(self, setup: Setup) -> Groups:
        return []

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        device = self.device(model, setup)
        fill(lambda filler: filler.fill_the_rest(device), [])
        return model


class Ddp(Engine):
    """`DistributedDataParallel`. Its first broadcast is skipped if all ranks filled the same
    values.
    """

    name = "ddp"

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, nn.parallel.DistributedDataParallel)

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        return module.module if isinstance(module, wrappers) else None

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        for module in model.modules():
            if (ddp := torch_dist.ddp_of(module)) is not None:
                ranks = tuple(dist.get_process_group_ranks(ddp.process_group))
                yield from ((id(p), ranks) for p in torch_dist.parameters_of_ddp(ddp))

    def check(self, model: nn.Module, setup: Setup) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("DDP needs a trainable parameter. For a frozen model, use none.")

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        device = setup.job_device()
        differing = []

        def stage(filler: Filler) -> None:
            differing.extend(filler.differing)
            filler.fill_the_rest(device)

        fill(stage, [peers.world()])
        return nn.parallel.DistributedDataParallel(model, init_sync=bool(differing))
