"""The cost of one model under any config, engine and world size."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit import engines, tape
from paraminit.engines.deepspeed.config import read_config
from paraminit.modules.selector import find_blocks
from paraminit.planner import fsdp, replicated, timeline, zero3
from paraminit.planner.inventory import Inventory, inventory_of
from paraminit.planner.ledger import Job, Ledger
from paraminit.recipe import steps
from paraminit.recipe.config import Config
from paraminit.recipe.distribution import setup_of
from paraminit.recompute.fake import FakeRun, NeedsValuesError, measure_on_fakes
from paraminit.recompute.twin import cast_inputs, cast_parameters, make_twin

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
    inventory: Inventory
    timeline: timeline.Timeline


def engine_of(config: Config) -> str:
    if config.sharding.deepspeed is None:
        return config.sharding.engine
    return f"zero{read_config(config.sharding.deepspeed).stage}"


class Estimator:
    """Traces a step once for each config that changes it. The model is only ever copied."""

    def __init__(self, model: nn.Module, example_inputs: Any, optimizer: str, on_cpu: bool) -> None:
        self.model, self.example_inputs = model, example_inputs
        self.optimizer, self.on_cpu = optimizer, on_cpu
        self._steps: dict[str, Step] = {}

    def cost(self, config: Config, world_size: int, engine: str | None = None) -> Ledger:
        engine = engine or engine_of(config)
        return ENGINES[engine](*self.step(config), self._job(config, world_size, engine)).replay()

    def step(self, config: Config) -> Step:
        dtype = self._compute_dtype(config)
        key = repr((config.blocks, config.norms, config.storage, config.checkpointing, dtype))
        if key not in self._steps:
            with warnings.catch_warnings():
                if self._steps:  # They would repeat, or be about a config that is only tried.
                    warnings.simplefilter("ignore")
                self._steps[key] = self._trace(config, dtype)
        return self._steps[key]

    def _trace(self, config: Config, dtype: torch.dtype | None) -> Step:
        model = _lazy_copy(self.model)
        steps.apply_norms(model, config)
        steps.apply_storage(model, config)
        steps.apply_checkpointing(model, config)
        inventory = inventory_of(
            model, [block.module for block in find_blocks(model, config.blocks)]
        )
        if self.example_inputs is None:
            return Step(
                inventory, timeline.assume(inventory, [n for n, _ in model.named_modules()])
            )
        try:
            trace = partial(_trace_step, inventory, dtype)
            return Step(inventory, measure_on_fakes(model, self.example_inputs, trace))
        except NeedsValuesError as error:
            raise ValueError(
                f"{type(model).__name__}.forward depends on the values of its tensors "
                f"({error.__cause__}), so it cannot be traced on fake ones. Leave out the example "
                "inputs, for a plan without activations."
            ) from error

    def _compute_dtype(self, config: Config) -> torch.dtype | None:
        return engines.named(config.sharding.engine).param_dtype(self.model, setup_of(config))

    def _job(self, config: Config, world_size: int, engine: str) -> Job:
        sharding, dtype = config.sharding, self._compute_dtype(config)
        zero: Any = None
        if engine.startswith("zero") and sharding.deepspeed is not None:
            zero = read_config(sharding.deepspeed).values.get("zero_optimization")
        zero = zero if isinstance(zero, dict) else {}
        return Job(
            world_size // sharding.replicas if engine.startswith("fsdp") else world_size,
            self.optimizer,
            self.on_cpu,
            dtype.itemsize if dtype else None,
            sharding.reduce_dtype.itemsize if sharding.reduce_dtype else None,
            sharding.reshard_after_forward,
            zero,
            _offloaded(zero, engine),
        )


def _trace_step(inventory: Inventory, dtype: torch.dtype | None, run: FakeRun) -> timeline.Timeline:
    if dtype is not None:
        cast_parameters(run.model, dtype)
        for name in inventory.units:
            hook = partial(cast_inputs, dtype)
            run.model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
    return timeline.trace(run, inventory)


def _offloaded(zero: dict[str, Any], engine: str) -> frozenset[str]:
    def is_on(key: str) -> bool:
        return (zero.get(key) or {}).get("device", "none") != "none"

    parts = set()
    if is_on("offload_param") and engine == "zero3":
        parts.add("parameters")
    if is_on("offload_optimizer") and engine != "zero0":
        parts |= {"optimizer"} if engine == "zero1" else {"optimizer", "gradients"}
    return frozenset(parts)


def _lazy_copy(model: nn.Module) -> nn.Module:
    """A copy on placeholders, which the steps of a recipe change without computing anything."""
    with tape.record():
        return make_twin(
            model, lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device="cpu")
        )
