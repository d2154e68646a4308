"""Wrap a lazy model in FSDP1 without ever making the whole model.

Each parameter is replaced with a stand-in of the same shape, and all stand-ins share one scratch
buffer. FSDP1 flattens and shards those as usual, which leaves noise in this rank's flat shards. The
recorded values are then written over that noise.
"""

import contextlib
import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import torch_dist, zero
from paraminit._compat.frames import depth_of_caller
from paraminit._compat.torch_module import parameters_of
from paraminit.engines.interface import Fill, Filler
from paraminit.engines.units import units_with_whole_ties
from paraminit.introspection import is_instance
from paraminit.managed import laziness
from paraminit.managed.parameter import manage
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import TensorKind, registered, walk
from paraminit.modules.repeats import has_forward
from paraminit.modules.selector import Selector, find_blocks
from paraminit.modules.snapshot import snapshot
from paraminit.modules.stored import stored_weights
from paraminit.ranks import devices, launcher, peers
from paraminit.ranks.dtensor import is_dtensor

_NOT_NEEDED = {
    "param_init_fn": "shard_fsdp1 gives the parameters their values",
    "sync_module_states": "ranks compare their recordings, and each computes its own shard",
}


def is_wrapper(module: nn.Module) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def wrap(model: nn.Module, blocks: "Selector | None", options: dict[str, Any], fill: Fill) -> Any:
    """Wrap `model` in FSDP1, fill its shards, and return the wrapper. All ranks must call it."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    _check_options(options, blocks)
    check_model(model)
    for name in {"ignored_modules", "ignored_states"} & set(options):
        options[name] = options[name] and list(options[name])  # it may be a generator
    if options.get("auto_wrap_policy") is None:
        options["auto_wrap_policy"] = _policy(model, blocks, ignored_in(options))
    device = options["device_id"] = devices.job_device(options.get("device_id"), model)
    launcher.ensure_process_group(device)
    wrappers = []

    def stage(filler: Filler) -> None:
        flattened = _swap_in_stand_ins(model, filler, ignored_in(options), device)
        wrappers.append(FullyShardedDataParallel(model, **options))
        fill_flat_shards(wrappers[0], filler, flattened)
        filler.fill_the_rest(device)

    fill(stage, groups_in(options))
    return wrappers[0]


def fill_flat_shards(
    root: Any, filler: Filler, targets: dict[tuple[nn.Module, str], Target]
) -> None:
    """Replace the stand-ins' noise in this rank's shards. `targets` are by module and key."""
    for unit in root.fsdp_modules(root):
        for part in torch_dist.flat_parameter_parts(unit):
            if (target := targets.get(part.places[0])) is not None:
                filler.cut(target, part.start, part.values(), later=True)


def _check_options(options: dict[str, Any], blocks: "Selector | None") -> None:
    """Raise for options that cannot work, and remove the unneeded options with a warning."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    known = [*inspect.signature(FullyShardedDataParallel).parameters][1:]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"shard_fsdp1() has no option {unknown[0]!r}. FSDP1 takes {known}.")
    if blocks is not None and options.get("auto_wrap_policy") is not None:
        raise ValueError("blocks= and auto_wrap_policy= both choose the units. Pass one of them.")
    for name, reason in _NOT_NEEDED.items():
        if options.pop(name, None):
            warnings.warn(f"{name}= is ignored: {reason}.", stacklevel=depth_of_caller())


def check_model(model: nn.Module) -> None:
    """Raise if FSDP1 cannot shard `model`."""
    laziness.check_model("shard_fsdp1", model)
    for name, module in walk(model):
        name = name or type(module).__name__
        if is_wrapper(module):
            raise ValueError(f"{name} is already wrapped in FSDP1. Shard it once.")
        if stored_weights(module):
            raise ValueError(
                f"{name} stores its weights as bytes (apply_layerwise_upcasting), which FSDP1 "
                "cannot flatten. Use shard(), which is FSDP2."
            )
    for holding in registered(walk(model)):
        if is_dtensor(holding.tensor) or zero.has_partition(holding.tensor):
            raise ValueError(
                f"{holding.name} is already distributed. To shard over tensor parallelism, use "
                "shard(model, mesh=), which is FSDP2."
            )
        if nn.parameter.is_lazy(holding.tensor) or holding.tensor.is_meta:
            raise ValueError(
                f"{holding.name} has no shape yet, or is on the meta device. Give it values inside "
                "the block: for a lazy layer, run one forward pass there."
            )


def _policy(model: nn.Module, blocks: "Selector | None", ignored: set[int]) -> Any:
    """Return an `auto_wrap_policy` that wraps each untied block and each module of an odd dtype."""
    from torch.distributed.fsdp.wrap import CustomPolicy

    names = {p: name for name, p in model.named_parameters() if id(p) not in ignored}
    block_modules = [block.module for block in find_blocks(model, blocks)]
    units = set(units_with_whole_ties(model, block_modules, names))
    # A unit flattens into one dtype, so a module that is kept in another is a unit of its own.
    usual = max(names, key=torch.numel).dtype if names else None
    for module in model.modules():
        if any(p.dtype != usual for p in module.parameters(recurse=False) if p in names):
            units.add(module)
    return CustomPolicy(lambda module: module in units and has_forward(module))


def _swap_in_stand_ins(
    model: nn.Module, filler: Filler, ignored: set[int], device: torch.device
) -> dict[tuple[nn.Module, str], Target]:
    """Replace the parameters with stand-ins, and return their targets by module and key.

    FSDP1 flattens memory, which placeholders lack.
    """
    modules = [module for _, module in walk(model)]
    # Wrapping takes parameters off modules, swaps their children and adds hooks.
    filler.undo.callback(snapshot(modules))
    for record in filter(None, map(record_of, modules)):
        filler.undo.callback(setattr, record, "tape", record.tape)
        record.tape = None  # or `parameters()` would refuse to list them for FSDP1
    targets = [
        t for t in filler.targets if t.kind is TensorKind.PARAMETER and id(t.tensor) not in ignored
    ]
    stand_ins = stand_ins_for([target.tensor for target in targets], device)
    for target, stand_in in zip(targets, stand_ins, strict=True):
        vars(stand_in).update(tape.attributes(target.tensor))
        manage(stand_in)
        for holding in target.holdings:
            if holding.kind is TensorKind.PARAMETER:
                parameters_of(holding.module)[holding.key] = stand_in
        filler.on_commit.append(lambda replaced=target.tensor: tape.mark_replaced(replaced))  # type: ignore[misc]
    return {
        (holding.module, holding.key): target for target in targets for holding in target.holdings
    }


def groups_in(options: dict[str, Any]) -> list[dist.ProcessGroup]:
    """Return the process groups that FSDP1 will shard and replicate over."""
    if options.get("device_mesh") is not None:
        return peers.groups_of(options["device_mesh"])
    given = options.get("process_group") or peers.world()
    groups = list(given) if isinstance(given, tuple) else [given]
    for group in groups:
        peers.check_group(group)
    return groups


def groups_that_wait(options: dict[str, Any]) -> list[dist.ProcessGroup]:
    """Return the groups whose ranks wait for a failed call, or none if the groups are invalid."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return groups_in(options) if peers.launched_job(peers.join_on_any_device) else []
    return []


def ignored_in(options: dict[str, Any]) -> set[int]:
    """Return the ids of the parameters that FSDP1 will leave alone."""
    ignored = [*(options.get("ignored_modules") or ()), *(options.get("ignored_states") or ())]
    per_item = (item.parameters() if isinstance(item, nn.Module) else [item] for item in ignored)
    return {id(parameter) for parameters in per_item for parameter in parameters}


def stand_ins_for(parameters: list[torch.Tensor], device: torch.device) -> list[nn.Parameter]:
    """Return parameters of the same shapes and dtypes that share one uninitialized buffer."""
    scratch = torch.empty(
        max((p.numel() * p.element_size() for p in parameters), default=0),
        dtype=torch.uint8,
        device=device,
    )
    views = (
        scratch[: p.numel() * p.element_size()].view(p.dtype).view(p.shape) for p in parameters
    )
    return [
        nn.Parameter(view.data, parameter.requires_grad)
        for view, parameter in zip(views, parameters, strict=True)
    ]
