"""`plan`: estimate each rank's memory under a recipe, before anything is launched."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit.base.collector import no_full_collections
from paraminit.base.sizes import parse_size
from paraminit.context.context import InitContext
from paraminit.modules.selector import find_blocks
from paraminit.parallel.plans import Patterns
from paraminit.planner import splits
from paraminit.planner.advice import suggest
from paraminit.planner.deepspeed_files import recipe_or_deepspeed
from paraminit.planner.estimator import Estimator, engine_of, lazy_copy
from paraminit.planner.ledger import OPTIMIZERS, Ledger
from paraminit.planner.notes import notes_on
from paraminit.planner.result import Bytes, Plan
from paraminit.planner.startup import startup_of
from paraminit.recipe import checks, layout, values
from paraminit.recipe.config import Config, ConfigLike
from paraminit.simulate import four_bit

_COMPARED = ("fsdp2", "fsdp1", "zero3", "zero2", "zero1", "ddp")


@no_full_collections()
def plan(
    model: nn.Module | Callable[[], nn.Module],
    config: "ConfigLike | None" = None,
    *,
    world_size: int,
    example_inputs: Any = None,
    memory: int | str | None = None,
    optimizer: str = "adamw",
    device: str | torch.device | None = None,
    pipeline_parallel: int = 1,
    tp_plan: Patterns | None = None,
    ep_plan: Patterns | None = None,
    quantize: str | None = None,
) -> Plan:
    """Estimate the fullest rank's memory in a training step of `prepare(model, config)`.

    No weight is allocated or read, and no process group is needed. The model and torch's generator
    are left as they were.

    Args:
        model: A lazy, meta or real model that is not yet sharded, or a function that builds one.
        config: A `Config`, a dict or a path, of a recipe or of DeepSpeed's own config. The default
            is FSDP2 in the model's own dtype.
        world_size: The number of ranks.
        example_inputs: One rank's largest batch: a dict of keyword arguments, a tuple of positional
            ones, or a tensor. Without it, activations are left out.
        memory: What one rank has, such as `"80GB"`. The plan then says whether what the
            allocator would reserve fits, and if not, the cheapest change that would.
        optimizer: `"adamw"`, `"adamw-fused"`, `"sgd-momentum"` or `"sgd"`.
        device: The kind of device that the job will run on, which this machine need not have. The
            default is the config's, or else this machine's.
        pipeline_parallel: The stages that the blocks and the ranks are shared out over. The
            example inputs are then one microbatch.
        tp_plan, ep_plan: As for `prepare`.
        quantize: Plan the frozen linear layers, but for the head, in bitsandbytes' 4 bits: `"nf4"`
            or `"fp4"`, or with double quantization `"nf4-double"` or `"fp4-double"`.
    """
    config = Config() if config is None else recipe_or_deepspeed(config)
    world_size = _read_count("world_size", world_size)
    stages = _read_count("pipeline_parallel", pipeline_parallel)
    limit = None if memory is None else parse_size(memory)
    optimizer = values.choice(*OPTIMIZERS)(optimizer)
    device = _device_type(device or config.materialize.device or "auto")
    if tape.is_recording():
        raise RuntimeError("plan() cannot run inside InitContext. Call it after the block.")
    model = model if isinstance(model, nn.Module) else build_lazily(model)
    plans = layout.Plans(tp_plan, ep_plan)
    _check_layout(model, config, world_size, stages)
    if quantize is not None:
        quantize = values.choice(*four_bit.KINDS)(quantize)
        _check_quantization(model, config, quantize)
    if any(parameter.is_meta for parameter in model.parameters()):
        model = lazy_copy(model)  # Some engines refuse meta tensors, but all accept placeholders.
    estimator = Estimator(model, plans, example_inputs, optimizer, device, stages, quantize)
    # The device's kernels decide what fits a checkpointing budget.
    with estimator.with_the_devices_kernels(set()):
        config = checks.check(
            model,
            config,
            example_inputs=example_inputs,
            plans=plans,
            world_size=world_size // stages,
            read_weights=False,
        )
    splits.check_deepspeed(model, config, plans, world_size)

    engine, degrees = engine_of(config), splits.degrees_of(config) | {"pipeline_parallel": stages}
    others = [name for name in _COMPARED if not (name == "fsdp1" and config.storage)]
    if max(degrees.values()) != 1:  # Other engines are compared only for plain data parallelism.
        others = []
    stage_costs = estimator.costs(config, world_size)
    costs = {engine: max(stage_costs, key=lambda ledger: ledger.reserved)}
    costs |= {name: estimator.cost(config, world_size, name) for name in others if name != engine}
    unstored = stage_costs
    if config.storage or quantize:
        unstored = estimator.as_in_a_checkpoint().ledgers(config.replace(storage=None), world_size)
    is_over = limit is not None and costs[engine].reserved > limit
    return Plan(
        type(model).__name__,
        sum(parameter.numel() for parameter in model.parameters()),
        world_size,
        engine,
        device,
        optimizer,
        {name: _bytes(cost) for name, cost in costs.items()},
        costs[engine].peak_phase,
        limit,
        suggest(estimator, config, world_size, limit or 0) if is_over else None,
        (*estimator.step(config).notes, *notes_on(config, stage_costs, costs, quantize)),
        functools.partial(_peak_at, estimator, config),
        degrees,
        startup_of(model, world_size, stage_costs, unstored),
    )


def build_lazily(build: Callable[[], nn.Module], dtype: torch.dtype | None = None) -> nn.Module:
    """Call `build` in a lazy `InitContext` block, and leave torch's generator unchanged."""
    if not callable(build):
        raise TypeError(f"plan() takes a model or a function that builds one, not {build!r}.")
    with torch.random.fork_rng(devices=[]), InitContext("cpu", dtype, lazy=True):
        model = build()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The function returned {type(model).__name__}, not an nn.Module.")
    return model


def _read_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"{name}={count!r} is not a whole number from 1 up.")
    return operator.index(count)


def _check_layout(model: nn.Module, config: Config, world_size: int, stages: int) -> None:
    if layout.is_split(model):
        raise ValueError(
            f"{type(model).__name__} is already split or sharded. Plan it as it was built, with "
            "the degrees in the config."
        )
    if stages == 1:
        return
    if config.sharding.engine != "fsdp2":
        raise ValueError("Pipeline stages are planned under the engine fsdp2 only.")
    blocks = len(find_blocks(model, config.blocks))
    if world_size % stages or stages > blocks:
        working = [n for n in range(1, max(blocks, 1) + 1) if world_size % n == 0]
        raise ValueError(
            f"{stages} pipeline stages cannot share {world_size} rank(s) evenly and each have one "
            f"of the {blocks} blocks. These would work: {', '.join(map(str, working))}."
        )


def _check_quantization(model: nn.Module, config: Config, kind: str) -> None:
    if not four_bit.layers_to_quantize(model):
        raise ValueError(
            f"{type(model).__name__} has no frozen linear layer to plan in {kind}. 4-bit weights "
            "cannot be trained: freeze them and add adapters, as --lora does."
        )
    if config.storage or splits.degrees_of(config)["tensor_parallel"] > 1:
        raise ValueError(f"Layers in {kind} take neither storage nor tensor parallelism.")


def _device_type(device: str | torch.device) -> str:
    if (name := values.device(str(device))) != "auto":
        return torch.device(name).type
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def _bytes(cost: Ledger) -> Bytes:
    totals = {"peak": cost.peak, "reserved": cost.reserved}
    return {**cost.most, "activations": cost.timeline.activation_bytes, **totals}


def _peak_at(estimator: Estimator, config: Config, engine: str, world_size: int) -> int | None:
    """Return the reserved bytes at `world_size`, or None if the layout does not allow that size."""
    if world_size % estimator.smallest_world(config):
        return None
    return estimator.cost(config, world_size, engine).reserved
