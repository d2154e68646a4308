"""`materialize`: compute the values of this rank's part of a lazy model."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit.base import interrupts
from paraminit.engines.interface import Builder, EngineConfig
from paraminit.fill.report import Report
from paraminit.fill.transaction import Options, fill
from paraminit.loading import Mismatch, Rename
from paraminit.managed import laziness, waiting
from paraminit.managed.targets import find_targets, is_placed, meshes_of
from paraminit.ranks import devices, peers
from paraminit.ranks.dtensor import is_dtensor
from paraminit.weights import Weights


@interrupts.deferred()
def materialize(
    model: nn.Module,
    *,
    device: devices.DeviceLike | None = None,
    weights: Weights | None = None,
    rename: Rename | None = None,
    on_mismatch: Mismatch = "error",
    deepspeed: "EngineConfig | None" = None,
    group: dist.ProcessGroup | None = None,
    threads: int | None = None,
    strict: bool | None = None,
) -> Report:
    """Compute this rank's part of every tensor of `model` that has no values yet.

    Parameter objects and ties are kept. If the call fails, the model is as it was. With DTensors,
    `deepspeed` or `group` it is a collective: ranks check that they recorded the same model, and
    if one fails, all raise.

    Args:
        model: A model from `InitContext(lazy=True)`, sharded or not, or any part of one.
        device: Where tensors go; by default the mesh's device, or else the context's. If there is
            neither, and `group` takes no host tensors (as with NCCL), they go to this rank's GPU.
        weights: A checkpoint file or folder, a Hub model id, a state dict, or a list of these in
            which later ones win. It is loaded into lazy and real tensors alike, and each rank
            reads its own part. A new head or adapter keeps its constructor's values.
        rename: A mapping or a function from the checkpoint's names to the model's.
        on_mismatch: For a tensor of another shape: `"error"`, `"init"` to leave it unloaded, or
            `"overlap"` to load the leading corner that both shapes have.
        deepspeed: A DeepSpeed config, as a dict or a path; by default the context's. Parameters
            take its precision, and under stage 3 become ready partitions. If the config has
            DeepSpeed cut the model (AutoTP, AutoEP), `weights` are only recorded, and the model
            stays lazy until `deepspeed.initialize`, its first use, or a call with neither argument.
        group: Ranks that must end up with the same model, such as DDP's. With `deepspeed`, its
            data-parallel group, by default all ranks.
        threads: How many threads fill; by default this rank's share of the node's cores.
        strict: For `weights`, as in `load`. True also raises, rather than warns, if nothing ever
            wrote a parameter's values.
    """
    with peers.failing_together(lambda: _groups_that_wait(model, group, deepspeed)):
        laziness.check_model("materialize", model)
        if group is not None:
            peers.check_group(group)
        options = Options(threads, strict, weights, rename, on_mismatch)
        place = None if device is None else devices.use_device(device)
        if deepspeed is None and weights is None and waiting.fills_on_use(model):
            return materialize_all([model], options, device=place, group=group)
        builder = _builder_for([model], deepspeed)
        return materialize_all([model], options, device=place, builder=builder, group=group)


def _builder_for(roots: list[nn.Module], deepspeed: "EngineConfig | None") -> Builder | None:
    """Return the builder for the `deepspeed` config, or else for the config of the roots' block."""
    engine = engines.named("deepspeed")
    return engine.builder_of(roots) if deepspeed is None else engine.builder(deepspeed)


def _groups_that_wait(model: object, group: object, deepspeed: object) -> list[dist.ProcessGroup]:
    """Return the process groups that must hear of a failed call, as far as its arguments tell."""
    roots = [model] if isinstance(model, nn.Module) else []
    meshes = meshes_of(find_targets(roots))
    groups = [mesh_group for mesh in meshes for mesh_group in peers.groups_of(mesh)]
    if isinstance(group, dist.ProcessGroup):
        return [group, *groups]
    if group is None and (deepspeed is not None or _builder_for(roots, None)):
        return [*peers.launched_job(engines.named("deepspeed").start_process_group), *groups]
    return groups


def materialize_all(
    roots: list[nn.Module],
    options: Options,
    *,
    device: torch.device | None = None,
    builder: Builder | None = None,
    group: dist.ProcessGroup | None = None,
) -> Report:
    """Fill several models in one transaction, as `materialize` does for one model.

    With DTensors, `builder` or `group`, all ranks must call it.
    """
    if builder is not None:
        return builder.fill(roots, functools.partial(fill, roots, options), group, device)
    if device is None and group is not None and devices.accelerator():
        if not any(map(is_placed, roots)):
            device = devices.collective_device(group)
    groups = [] if group is None else [group]
    with devices.current(_working_device(roots, device)):
        return fill(roots, options, lambda filler: filler.fill_the_rest(device), groups)


def _working_device(roots: list[nn.Module], device: torch.device | None) -> torch.device | None:
    """Return the device to make current for collectives and pinned memory, or None.

    A model with DTensors needs none, since its mesh has already set the current device.
    """
    if not devices.accelerator() or any(is_dtensor(p) for root in roots for p in root.parameters()):
        return None
    return device or next(filter(None, map(devices.device_of, roots)), None)
