"""Estimate one model's memory under any config, engine and world size.

The recipe's steps are applied to a lazy copy of the model, which is traced into a timeline. The
trace is cached, and each engine and world size only replays it in a new ledger.
"""

import copy
import gc
import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit import engines, tape
from paraminit.engines.deepspeed.config import read_config
from paraminit.modules.selector import find_blocks
from paraminit.planner import fsdp, pipeline, replicated, splits, timeline, zero3
from paraminit.planner.inventory import Inventory, inventory_of
from paraminit.planner.ledger import Job, Ledger
from paraminit.planner.repeats import EqualBlocks
from paraminit.planner.zero_settings import FLOAT32_SIZE, ZeroSettings
from paraminit.ranks import devices
from paraminit.recipe import layout, steps
from paraminit.recipe.config import Config
from paraminit.recipe.distribution import setup_of
from paraminit.simulate import four_bit, kernels
from paraminit.simulate.fake import FakeRun, NeedsValuesError, measure_on_fakes
from paraminit.simulate.split_loss import SplitLoss
from paraminit.simulate.twin import cast_inputs, cast_parameters, make_twin

ENGINES: dict[str, type[Ledger]] = {
    "fsdp2": fsdp.Fsdp2,
    "fsdp1": fsdp.Fsdp1,
    "zero3": zero3.Zero3,
    "zero2": replicated.Zero2,
    "zero1": replicated.Zero1,
    "zero0": replicated.Zero0,
    "ddp": replicated.Ddp,
    "none": replicated.Single,
}


class Step(NamedTuple):
    """One traced training step, with notes for the user from the trace."""

    inventory: Inventory
    timeline: timeline.Timeline
    notes: tuple[str, ...] = ()


def engine_of(config: Config) -> str:
    """Return the config's key in `ENGINES`, which for DeepSpeed names the ZeRO stage."""
    if config.sharding.deepspeed is None:
        return config.sharding.engine
    return f"zero{read_config(config.sharding.deepspeed).stage}"


class Estimator:
    """Computes ledgers for one model, which it copies and never changes.

    The step is traced once for each config that affects the trace.
    """

    # A plan from an earlier release is unpickled without these.
    plans, stages = layout.Plans(), 1
    accelerator: torch.device | None = None
    quantize: str | None = None

    def __init__(
        self,
        model: nn.Module,
        plans: layout.Plans,
        example_inputs: Any,
        optimizer: str,
        device: str,
        stages: int,
        quantize: str | None = None,
    ) -> None:
        self.quantize = quantize
        self.model, self.plans, self.example_inputs = model, plans, example_inputs
        self.optimizer, self.on_cpu, self.stages = optimizer, device == "cpu", stages
        present = torch.accelerator.current_accelerator(check_available=True)
        if present is not None and present.type == device:
            self.accelerator = devices.resolve_device(device)
        self._steps: dict[str, Step] = {}

    def cost(self, config: Config, world_size: int, engine: str | None = None) -> Ledger:
        """Return the replayed ledger of the pipeline stage that reserves the most memory."""
        return max(self.costs(config, world_size, engine), key=lambda ledger: ledger.reserved)

    def costs(self, config: Config, world_size: int, engine: str | None = None) -> list[Ledger]:
        """Return the replayed ledger of each pipeline stage."""
        return [ledger.replay() for ledger in self.ledgers(config, world_size, engine)]

    def ledgers(self, config: Config, world_size: int, engine: str | None = None) -> list[Ledger]:
        """Return a ledger for each pipeline stage, not yet replayed."""
        engine, step = engine or engine_of(config), self.step(config)
        job = self._job(config, world_size // self.stages, engine)
        if self.stages == 1:
            kind = ENGINES[engine]
            if engine == "zero1" and _sums_in_float32(job, self._compute_dtype(config)):
                kind = replicated.Zero1InBfloat16
            return [kind(step.inventory, step.timeline, job)]
        stages = pipeline.stages(step.inventory, step.timeline, self.stages)
        return [pipeline.Stage(*stage, job) for stage in stages]

    def smallest_world(self, config: Config) -> int:
        """Return the smallest world size that the layout allows. All others are multiples of it."""
        secondary = splits.zero_settings(config).secondary_ranks
        split = math.lcm(*splits.degrees_of(config).values(), secondary)
        return self.stages * config.sharding.replicas * split

    def step(self, config: Config) -> Step:
        """Return the traced step for `config`, from the cache if possible."""
        dtype = self._compute_dtype(config)
        degrees = tuple(splits.degrees_of(config).values())
        key = repr((config.blocks, config.norms, config.storage, config.checkpointing, dtype))
        if degrees != (1, 1):
            key += repr(degrees)
        if key not in self._steps:
            if self._steps:
                # `plan` postpones full garbage collections, so free the last trace's twins here.
                gc.collect()
            with warnings.catch_warnings():
                # Later warnings would repeat the first, or be about a config that is only tried.
                if self._steps:
                    warnings.simplefilter("ignore")
                self._steps[key] = self._trace(config, dtype)
        return self._steps[key]

    def with_the_devices_kernels(self, notes: set[str]) -> AbstractContextManager[None]:
        """Return a context that imitates GPU kernels, if the planned GPU is absent here."""
        is_absent = not self.on_cpu and self.accelerator is None
        return kernels.as_on_a_gpu(notes) if is_absent else nullcontext()

    def as_in_a_checkpoint(self) -> "Estimator":
        """Return an estimator for the weights alone, before they are quantized."""
        other = copy.copy(self)
        other.example_inputs, other.quantize, other._steps = None, None, {}
        return other

    def _trace(self, config: Config, dtype: torch.dtype | None) -> Step:
        model = lazy_copy(self.model)
        steps.apply_norms(model, config)
        steps.apply_storage(model, config)
        four_bit.shrink(model, self.quantize, dtype)
        layers, experts = layout.shrink(model, *splits.as_recipe(model, config, self.plans))
        steps.apply_checkpointing(model, config)
        blocks = [block.module for block in find_blocks(model, config.blocks)]
        inventory = inventory_of(model, blocks, layers, experts)
        if self.example_inputs is None:
            names = [name for name, _ in model.named_modules()]
            return Step(inventory, timeline.assume(inventory, names))
        notes: set[str] = set()
        with self.with_the_devices_kernels(notes):
            return Step(inventory, self._timeline(model, inventory, dtype), tuple(notes))

    def _timeline(
        self, model: nn.Module, inventory: Inventory, dtype: torch.dtype | None
    ) -> timeline.Timeline:
        """Trace the step with repeated blocks skipped, or with all blocks if that fails."""

        def traced(skips: bool) -> timeline.Timeline:
            trace = partial(_trace_step, inventory, dtype, skips)
            device = self.accelerator or devices.CPU
            return measure_on_fakes(model, self.example_inputs, trace, device)

        try:
            try:
                return traced(skips=True)
            except NeedsValuesError:
                raise
            except Exception:  # A block may need state that a skipped block would have set.
                return traced(skips=False)
        except NeedsValuesError as error:
            raise ValueError(
                f"{type(model).__name__}.forward depends on the values of its tensors "
                f"({error.__cause__}), so it cannot be traced on fake ones. Leave out the example "
                "inputs, for a plan without activations."
            ) from error

    def _compute_dtype(self, config: Config) -> torch.dtype | None:
        return engines.named(config.sharding.engine).param_dtype(self.model, setup_of(config))

    def _job(self, config: Config, ranks: int, engine: str) -> Job:
        """Collect the engine's settings, for a pipeline stage of `ranks` ranks."""
        sharding, dtype = config.sharding, self._compute_dtype(config)
        zero = splits.zero_settings(config) if engine.startswith("zero") else ZeroSettings()
        degrees = splits.degrees_of(config)
        if engine.startswith("fsdp"):
            ranks //= sharding.replicas
        return Job(
            ranks // degrees["tensor_parallel"],
            self.optimizer,
            self.on_cpu,
            dtype.itemsize if dtype else None,
            sharding.reduce_dtype.itemsize if sharding.reduce_dtype else None,
            sharding.reshard_after_forward,
            zero,
            _offloaded(zero, engine, ("cpu", "nvme")),
            _offloaded(zero, engine, ("nvme",)),
            ranks // degrees["expert_parallel"],
            sharding.replicas > 1,
        )


def _trace_step(
    inventory: Inventory, dtype: torch.dtype | None, skips: bool, run: FakeRun
) -> timeline.Timeline:
    """Trace `run` in the compute dtype. With `skips`, repeated blocks are traced only once."""
    if dtype is not None:
        cast_parameters(run.model, dtype)
        for name in inventory.units:
            hook = partial(cast_inputs, dtype)
            run.model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
    shortcut = EqualBlocks(run.model, inventory) if skips else None
    loss = SplitLoss(run.model)
    with loss if loss.widths else nullcontext():
        return timeline.trace(run, inventory, shortcut)


def _sums_in_float32(job: Job, dtype: torch.dtype | None) -> bool:
    """Return whether DeepSpeed accumulates bfloat16 gradients in float32, without offloading."""
    is_offloaded = job.zero.optimizer_device != "none"
    is_wider = dtype is torch.bfloat16 and job.zero.accumulation_size == FLOAT32_SIZE
    return is_wider and not is_offloaded


def _offloaded(zero: ZeroSettings, engine: str, places: tuple[str, ...]) -> frozenset[str]:
    """Return the ledger's parts that DeepSpeed offloads to any of the devices in `places`."""
    parts = set()
    if zero.parameter_device in places and engine == "zero3":
        parts.add("parameters")
    if zero.optimizer_device in places and engine != "zero0":
        parts |= {"optimizer"} if engine == "zero1" else {"optimizer", "gradients"}
    return frozenset(parts)


def lazy_copy(model: nn.Module) -> nn.Module:
    """Return a copy on placeholders, which a recipe's steps change without computing anything."""
    with tape.record():
        return make_twin(
            model, lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device="cpu")
        )
