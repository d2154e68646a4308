"""`shard_fsdp1`: FSDP1 around a lazy model."""

import dataclasses
import inspect
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paraminit import tape
from paraminit.engines import fsdp1, launcher, zero
from paraminit.engines.dtensor import is_dtensor
from paraminit.engines.units import units_with_whole_ties
from paraminit.init.filling import Filler, Options, fill
from paraminit.init.holdings import Kind, registered, walk
from paraminit.init.parameter import manage
from paraminit.init.patch import record_of
from paraminit.init.targets import Target
from paraminit.modules._private import parameters_of
from paraminit.modules.repeats import is_called
from paraminit.modules.selector import Selector, find_blocks

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel

_NOT_NEEDED = {
    "param_init_fn": "shard_fsdp1 gives the parameters their values",
    "sync_module_states": "ranks compare their recordings, and each computes its own shard",
}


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
    from torch.distributed.fsdp import FullyShardedDataParallel

    own = {field.name for field in dataclasses.fields(Options)}
    how = Options(**{name: options.pop(name) for name in own & set(options)})
    _check_options(options, blocks)
    _check_model(model)
    for name in {"ignored_modules", "ignored_states"} & set(options):
        options[name] = options[name] and list(options[name])  # it may be a generator
    if options.get("auto_wrap_policy") is None:
        options["auto_wrap_policy"] = _policy(model, blocks, fsdp1.ignored_in(options))
    device = options["device_id"] = fsdp1.compute_device(options.get("device_id"))
    launcher.ensure_process_group(device)
    wrappers = []

    def stage(filler: Filler) -> None:
        flattened = _swap_in_stand_ins(model, filler, fsdp1.ignored_in(options), device)
        wrappers.append(FullyShardedDataParallel(model, **options))
        for wrapper in FullyShardedDataParallel.fsdp_modules(wrappers[0]):
            for run in fsdp1.runs_of(wrapper):
                module, key = run.names[0]
                filler.cut(flattened[id(module), key], run.start, run.values)
        filler.fill_the_rest(device)

    fill([model], how, stage, fsdp1.groups_in(options))
    return wrappers[0]


def check(model: nn.Module) -> None:
    """Raise what `shard_fsdp1` would about the model, and change nothing."""
    _check_model(model)


def _check_options(options: dict[str, Any], blocks: "Selector | None") -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    known = [*inspect.signature(FullyShardedDataParallel).parameters][1:]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"shard_fsdp1() has no option {unknown[0]!r}. FSDP1 takes {known}.")
    if blocks is not None and options.get("auto_wrap_policy") is not None:
        raise ValueError("blocks= and auto_wrap_policy= both choose the units. Pass one of them.")
    for name, reason in _NOT_NEEDED.items():
        if options.pop(name, None):
            warnings.warn(f"{name}= is ignored: {reason}.", stacklevel=3)


def _check_model(model: nn.Module) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not isinstance(model, nn.Module):
        raise TypeError(f"shard_fsdp1() takes an nn.Module, not {type(model).__name__}.")
    if tape.is_recording():
        raise RuntimeError("shard_fsdp1() cannot run inside InitContext. Call it after the block.")
    for name, module in walk(model):
        name = name or type(module).__name__
        if isinstance(module, FullyShardedDataParallel):
            raise ValueError(f"{name} is already wrapped in FSDP1. Shard it once.")
        if vars(module).get("_paraminit_stored"):
            raise ValueError(
                f"{name} stores its weights as bytes (apply_layerwise_upcasting), which FSDP1 "
                "cannot flatten. Use shard(), which is FSDP2."
            )
    for held in registered(walk(model)):
        if is_dtensor(held.tensor) or zero.is_partitioned(held.tensor):
            raise ValueError(
                f"{held.name} is already distributed. To shard over tensor parallelism, use "
                "shard(model, mesh=), which is FSDP2."
            )
        if nn.parameter.is_lazy(held.tensor) or held.tensor.is_meta:
            raise ValueError(
                f"{held.name} has no shape yet, or is on the meta device. Give it values inside "
                "the block: for a lazy layer, run one forward pass there."
            )


def _policy(model: nn.Module, blocks: "Selector | None", ignored: set[int]) -> Any:
    from torch.distributed.fsdp.wrap import CustomPolicy

    names = {p: name for name, p in model.named_parameters() if id(p) not in ignored}
    found = [block.module for block in find_blocks(model, blocks)]
    units = set(units_with_whole_ties(model, found, names))
    # A unit flattens into one dtype, so a module that is kept in another is a unit of its own.
    usual = max(names, key=torch.numel).dtype if names else None
    for module in model.modules():
        if any(p.dtype != usual for p in module.parameters(recurse=False) if p in names):
            units.add(module)
    return CustomPolicy(lambda module: module in units and is_called(module))


def _swap_in_stand_ins(
    model: nn.Module, filler: Filler, ignored: set[int], device: torch.device
) -> dict[tuple[int, str], Target]:
    """FSDP1 flattens memory, which placeholders lack. Returns the targets by module and key."""
    modules = [module for _, module in walk(model)]
    fsdp1.restore_on(filler.undo, modules)
    for record in filter(None, map(record_of, modules)):
        filler.undo.callback(setattr, record, "tape", record.tape)
        record.tape = None  # which lets FSDP1 list the parameters
    targets = [
        t for t in filler.targets if t.kind is Kind.PARAMETER and id(t.tensor) not in ignored
    ]
    stand_ins = fsdp1.stand_ins([target.tensor for target in targets], device)
    for target, stand_in in zip(targets, stand_ins, strict=True):
        vars(stand_in).update(tape.attributes(target.tensor))
        manage(stand_in)
        for held in target.holdings:
            if held.kind is Kind.PARAMETER:
                parameters_of(held.module)[held.key] = stand_in
        filler.on_commit.append(lambda replaced=target.tensor: tape.retire(replaced))  # type: ignore[misc]
    return {(id(held.module), held.key): target for target in targets for held in target.holdings}
