"""Check a config against a model, without changing either."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit.loading import Load
from paraminit.managed import laziness
from paraminit.modules.matcher import find_modules, no_match_error, suggestion
from paraminit.modules.selector import find_blocks
from paraminit.ranks import devices
from paraminit.recipe import distribution, layout, steps
from paraminit.recipe.config import Config
from paraminit.recompute.apply import choose_policy
from paraminit.recompute.policy import BlockPolicy
from paraminit.simulate.structure import copy_structure
from paraminit.simulate.twin import cast_parameters, make_twin
from paraminit.upcasting import convert
from paraminit.upcasting.choice import TRAINABLE

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def check(
    model: nn.Module,
    config: Config,
    *,
    example_inputs: Any = None,
    mesh: "DeviceMesh | None" = None,
    plans: layout.Plans = layout.Plans(),  # noqa: B008
    world_size: int | None = None,
    read_weights: bool = True,
) -> Config:
    """Raise the errors that `prepare` would. Return `config`, with any budget turned into a target.

    Args:
        world_size: The ranks to check for; by default the process group's.
        read_weights: Whether to match the headers of `materialize.weights` with the model.
    """
    _check_model(model)
    engine = engines.named(config.sharding.engine)
    setup = distribution.setup_of(config, mesh, model)
    for refusal in engine.refusals:
        if refusal.applies(setup):
            with config._blaming(refusal.key):
                raise ValueError(refusal.why)
    with config._blaming("blocks"):
        find_blocks(model, config.blocks)
    stored = _check_storage(model, config)
    _check_compile(config)
    _check_mesh(model, config, mesh)
    ranks = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
    layout.check(model, config, plans, ranks)
    with config._blaming("sharding.engine"):
        for other in engines.ENGINES:
            if other is not engine:
                other.check_rival(model, engine.name)
        engine.check(model, setup)
    dtype = engine.param_dtype(model, setup)
    if read_weights and config.materialize.weights:
        _check_weights(model, config, stored)
    if config.materialize.device not in (None, "auto") and world_size is None:
        with config._blaming("materialize.device"):
            devices.resolve_device(config.materialize.device)
    if world_size is None and example_inputs is not None:
        device = engine.device(model, setup) or devices.device_of(model) or devices.CPU
        example_inputs = copy_structure(example_inputs, lambda leaf: _moved(leaf, device), {})
    return _settle_checkpointing(model, config, plans, example_inputs, dtype)


def _check_model(model: nn.Module) -> None:
    laziness.check_model("prepare", model)
    for name, module in model.named_modules():
        if engines.engine_of_wrapper(module) is not engines.NONE:
            raise ValueError(
                f"{name or type(module).__name__} is already sharded or wrapped by an engine. "
                "Call prepare() once, on the model as it was built."
            )


def _check_storage(model: nn.Module, config: Config) -> list[str]:
    """Check the storage section, and return the names of the weights that will be stored."""
    if config.storage is None:
        return []
    with config._blaming("storage.skip_classes"):
        for name in config.storage.skip_classes:
            if not find_modules(model, name):
                raise no_match_error(f"{name!r} matches no module", name, model.modules())
    with config._blaming("storage"):
        choice = steps.weights_to_store(model, config.storage)
        if not choice.cast:
            reasons = list(dict.fromkeys(choice.skipped.values())) or ["no layer is covered"]
            raise ValueError(
                "Only frozen weights are stored, and there is none. Freeze them before prepare(), "
                "or leave this section out."
                if TRAINABLE in reasons
                else f"No weight would be stored ({'; '.join(reasons[:4])})."
            )
        steps.compute_dtype(choice, config.storage)
        convert.check_storable(choice)
    return choice.cast


def _check_compile(config: Config) -> None:
    if config.compile is None:
        return
    options = dataclasses.asdict(config.compile)
    for key, tried in (("backend", {"backend": config.compile.backend}), ("mode", options)):
        with config._blaming(f"compile.{key}"):
            try:
                # This call only looks up the backend and the mode, and compiles nothing.
                torch.compile(lambda: None, **tried)
            except RuntimeError as error:
                known = torch.compiler.list_backends(()) if key == "backend" else ()
                raise ValueError(f"{error}{suggestion(options[key], known)}") from None


def _check_mesh(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> None:
    if mesh is None:
        return
    sharding = config.sharding
    with config._blaming("sharding"):
        if sharding.engine != "fsdp2" or sharding.replicas > 1:
            raise ValueError("mesh= is for the engine fsdp2, and takes the place of replicas.")
        if sharding.tensor_parallel * sharding.expert_parallel > 1 and not layout.is_split(model):
            raise ValueError(
                "With tensor_parallel or expert_parallel, prepare() makes the meshes. Leave mesh= "
                "out, or split the model yourself before the call."
            )


def _check_weights(model: nn.Module, config: Config, stored: list[str]) -> None:
    """Match the checkpoint's headers with the model. A stored weight must load in full."""
    options = distribution.loading_options(config)
    loaded = Load(model, **options).loaded
    if stored and config.materialize.on_mismatch == "overlap":
        options.update(on_mismatch="init", strict=False)
        whole = Load(model, **options).loaded
        if in_part := sorted(set(stored) & set(loaded) - set(whole)):
            with config._blaming("materialize.on_mismatch"):
                raise ValueError(
                    f"{in_part[0]} has another shape in the weights, and a stored weight cannot "
                    "be loaded in part. Add it to storage.skip."
                )


def _settle_checkpointing(
    model: nn.Module,
    config: Config,
    plans: layout.Plans,
    example_inputs: Any,
    dtype: torch.dtype | None,
) -> Config:
    """Check the checkpointing section. Return `config`, with any budget turned into a target."""
    section = config.checkpointing
    if section is None:
        return config
    if section.budget is None:
        with config._blaming("checkpointing.target"):
            policy = choose_policy(model, section.target, blocks=config.blocks, mode=section.mode)
        if config.compile and config.compile.fullgraph and "offload" in policy.modes.values():
            with config._blaming("compile.fullgraph"):
                raise ValueError("Offloading breaks the graph. Use another checkpointing mode.")
        return config
    with config._blaming("checkpointing.budget"):
        if example_inputs is None:
            raise ValueError("Activations depend on the batch. Pass example_inputs= to prepare().")
        if any("forward" in vars(m) and layout.is_split(m) for m in model.modules()):
            raise ValueError(
                "The model's layers are split and have forwards of their own, which cannot run on "
                "fake tensors. Let sharding.tensor_parallel split it, or give a target."
            )
        policy = _fit_budget(model, config, plans, example_inputs, dtype)
    return config.replace(checkpointing={"budget": None, "target": policy.target or "none"})


def _moved(leaf: Any, device: torch.device) -> Any:
    """Move one example input to the training device, whose kernels decide the activations."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return torch.empty_like(leaf, device=device) if leaf.is_meta else leaf.to(device)


def _fit_budget(
    model: nn.Module,
    config: Config,
    plans: layout.Plans,
    example_inputs: Any,
    dtype: torch.dtype | None,
) -> BlockPolicy:
    """Return the activation checkpointing policy that fits the config's budget.

    The policy is fitted on a twin to which the other steps are applied, since each of them changes
    the activations.
    """
    assert config.checkpointing is not None
    twin = make_twin(
        model, lambda _, shape, tensor_dtype: torch.empty(shape, dtype=tensor_dtype, device="meta")
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The steps warn again when they run on the model.
        steps.apply_norms(twin, config)
        steps.apply_storage(twin, config)
    if not layout.is_split(model):
        layout.shrink(twin, config, plans)
    cast_parameters(twin, dtype)
    budget = config.checkpointing.budget
    return choose_policy(twin, blocks=config.blocks, budget=budget, example_inputs=example_inputs)
