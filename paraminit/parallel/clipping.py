"""`clip_grad_norm_`: the gradient norm of the whole model, however it is spread over ranks.

Each rank takes the norm of the parts that it holds. Parts are combined over the groups that split
a tensor, and never over those that only replicate it, so each element counts once.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paraminit import engines
from paraminit._compat import zero, zero_layouts
from paraminit._compat.torch_dist import (
    holders_of_flat_gradients,
    is_flattened,
    pipeline_axis,
    root_mesh,
)
from paraminit.engines.deepspeed.gradients import Counted, counted_in
from paraminit.errors import RankMismatchError
from paraminit.managed.laziness import some_of
from paraminit.parallel.ties import repeated_by_stages
from paraminit.ranks import devices, peers
from paraminit.ranks.dtensor import is_dtensor, local, reduced

Groups = tuple[dist.ProcessGroup, ...]


class _Gradients(NamedTuple):
    """This rank's gradients: their norms, and a function that scales them all in place."""

    norms: dict[Groups, list[Tensor]]
    """The norms of this rank's shards, by the process groups that hold the other shards."""
    multiply: Callable[[Tensor], None]


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module | Sequence[nn.Module],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Clip gradients as `torch.nn.utils.clip_grad_norm_` would in one process.

    Call it on every rank, between the step's last backward pass and the optimizer's step.

    Args:
        model: What you train: the model, its DDP or FSDP1 wrapper, or the DeepSpeed engine. In a
            pipeline, this rank's stage, or a list of its stages.
        max_norm: The norm to scale the gradients down to, if theirs is larger.
        norm_type: A positive number, or `inf`.
        pipeline_group: One rank of each stage. By default, the dimension of the parameters' mesh
            that is named `pp`, `pipeline` or `stage`, if there is one.

    Returns:
        The norm before clipping, as a plain 0-d tensor on every rank.
    """
    roots: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not roots or not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError("clip_grad_norm_() takes the model itself, and not its parameters.")
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"norm_type={norm_type} is not a norm. Pass a positive number, or inf.")
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm} would reverse the gradients. Pass 0 or more.")
    if pipeline_group is not None:
        peers.check_group(pipeline_group)

    modules = nn.ModuleList(roots)
    engines.reshard(modules.modules())  # a forward pass leaves gathered copies, without gradients
    stages = (pipeline_group,) if pipeline_group is not None else _stages_of(modules.parameters())
    device = next((local(p).device for p in modules.parameters()), torch.device("cpu"))
    if engine := next(filter(engines.named("deepspeed").is_wrapper, roots), None):
        gradients = _of_deepspeed(engine, order)
        if (own_stages := zero_layouts.stage_group(engine)) is not None:
            stages = stages or (own_stages,)
    else:
        repeated: Collection[nn.Parameter] = ()
        if stages or len(roots) > 1:
            repeated = repeated_by_stages(roots, stages, functools.partial(_whole_norm, device))
        gradients = _of_torch(modules, order, repeated)

    parts = [_combined(norms, groups, order, device) for groups, norms in gradients.norms.items()]
    total = _combined(parts, stages, order, device)
    gradients.multiply((max_norm / (total + 1e-6)).clamp(max=1.0))
    return total


def _of_torch(model: nn.Module, order: float, uncounted: Collection[nn.Parameter]) -> _Gradients:
    """Collect the gradients of a plain, DDP, FSDP or tensor-parallel model.

    The gradients of `uncounted` are scaled too, but do not count towards the norm.
    """
    flat_groups = {
        parameter: groups
        for module in model.modules()
        if engines.named("fsdp1").is_wrapper(module)
        for parameter, groups in holders_of_flat_gradients(module)
    }
    norms: dict[Groups, list[Tensor]] = defaultdict(list)
    shards = []
    for parameter in dict.fromkeys([*model.parameters(), *flat_groups]):
        if zero.is_partitioned_by_an_optimizer(parameter):
            raise ValueError(
                "DeepSpeed holds this model's gradients. Pass the engine that "
                "deepspeed.initialize returned, and not its module."
            )
        if is_flattened(parameter) and parameter not in flat_groups:
            raise ValueError("FSDP1 has flattened this model. Pass its outermost wrapper.")
        gradient = _reduced_gradient(parameter)
        # Make the entry even without a gradient. Other ranks may have one, and all must join the
        # all-reduce.
        group_norms = norms[
            flat_groups.get(parameter) or _splitting(parameter if gradient is None else gradient)
        ]
        if gradient is not None and local(gradient).numel():
            shards.append(local(gradient))
            if parameter not in uncounted:
                group_norms.append(norm_of(shards[-1], order))

    def multiply(factor: Tensor) -> None:
        factor_on = functools.cache(factor.to)
        for gradient in shards:
            gradient.mul_(factor_on(gradient.device))

    return _Gradients(norms, multiply)


def _of_deepspeed(engine: Any, order: float) -> _Gradients:
    """Collect an engine's gradients through DeepSpeed's accessors.

    Below stage 3, those gather one whole gradient at a time.
    """
    from deepspeed import utils

    if not engine.is_gradient_accumulation_boundary():
        raise RuntimeError(
            "DeepSpeed is still accumulating this step's gradients. Clip only if "
            "engine.is_gradient_accumulation_boundary(), between backward() and step()."
        )
    is_stage_3 = engine.zero_optimization_stage() == 3
    read = utils.safe_get_local_grad if is_stage_3 else utils.safe_get_full_grad
    write = utils.safe_set_local_grad if is_stage_3 else zero.set_full_gradient
    trained, loss_scale = list(counted_in(engine)), zero.loss_scale(engine)
    norms: dict[Groups, list[Tensor]] = defaultdict(list)
    of_copies = []
    for counted in trained:
        gradient = read(counted.parameter)
        parts = [] if gradient is None else counted.parts_of(gradient)
        part_norms = [norm_of(part, order) / loss_scale for part in parts]
        norms[counted.groups] += part_norms
        if counted.copies is not None:
            of_copies.append((counted, _combined(part_norms, (), order, engine.device)))
    if of_copies:
        _check_copies(of_copies, engine.device)

    def multiply(factor: Tensor) -> None:
        # An overflow stays non-finite (inf times 0 is NaN), so DeepSpeed still skips that step.
        if (number := factor.item()) < 1:
            for parameter in (counted.parameter for counted in trained):
                if (gradient := read(parameter)) is not None:
                    write(parameter, gradient * number)

    return _Gradients(norms, multiply)


def _check_copies(norms: list[tuple[Counted, Tensor]], device: torch.device) -> None:
    """Raise if supposed replicas have different gradient norms. All ranks must call it.

    Under `mpu=`, a parameter that is not marked as split counts once, which is right only if it is
    a replica.
    """
    local_norms, group = torch.stack([norm for _, norm in norms]), norms[0][0].copies
    ends = torch.stack([local_norms, -local_norms]).to(device)
    dist.all_reduce(ends, dist.ReduceOp.MAX, group)
    # The tolerance allows for kernels that are not deterministic. An overflow compares as false.
    differs = (ends[0] + ends[1] > 0.01 * ends[0]) & ends[0].isfinite()
    differs = differs.to(torch.int32)
    for partitioning in dict.fromkeys(g for counted, _ in norms for g in counted.groups):
        dist.all_reduce(differs, dist.ReduceOp.MAX, partitioning)
    flags = differs.tolist()
    if names := [counted.name for (counted, _), flag in zip(norms, flags, strict=True) if flag]:
        raise RankMismatchError(
            f"The model-parallel ranks have different gradients for {some_of(names)}. Set "
            "tensor_model_parallel = True on each parameter that is split, and all-reduce the "
            "gradients of copies before clipping."
        )


def _reduced_gradient(parameter: nn.Parameter) -> Tensor | None:
    """Return the parameter's gradient, after replacing a `Partial` gradient with its reduction."""
    if parameter.grad is not None and is_dtensor(parameter.grad):
        parameter.grad = reduced(parameter.grad)
    return parameter.grad


def _whole_norm(device: torch.device, parameter: nn.Parameter) -> float:
    """Return the 2-norm of a parameter's whole gradient. All ranks that shard it must call it."""
    if (gradient := _reduced_gradient(parameter)) is None:
        return _combined([], _splitting(parameter), 2, device).item()
    return _combined([norm_of(local(gradient), 2)], _splitting(gradient), 2, device).item()


def _splitting(tensor: Tensor) -> Groups:
    """Return the process groups of the mesh axes along which `tensor` is not replicated."""
    if not is_dtensor(tensor):
        return ()
    axes = (axis for axis, p in enumerate(tensor.placements) if not p.is_replicate())
    return tuple(map(tensor.device_mesh.get_group, axes))


def _stages_of(parameters: Iterable[Tensor]) -> Groups:
    """Return the group of the pipeline axis of the parameters' root mesh, if there is one."""
    for mesh in dict.fromkeys(p.device_mesh for p in parameters if is_dtensor(p)):
        root = root_mesh(mesh)
        if name := pipeline_axis(root.mesh_dim_names, mesh.mesh_dim_names):
            return (root.get_group(name),)
    return ()


def norm_of(tensor: Tensor, order: float) -> Tensor:
    """Return the vector norm of a dense or sparse tensor, computed in float32 or wider."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    dtype = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, order, dtype=dtype)


def _combined(norms: list[Tensor], groups: Groups, order: float, device: torch.device) -> Tensor:
    """Return the norm of all ranks' `norms`. All ranks of `groups` must call it.

    The ranks' totals are gathered and not reduced, since an all-reduce by maximum may drop a NaN.
    """
    local_norms = [norm.to(device) for norm in norms] or [torch.zeros((), device=device)]
    total = norm_of(torch.stack(local_norms), order)
    for group in groups:
        # The ranks must send one dtype, and only some of them may have float64 gradients.
        parts = torch.zeros(
            group.size(), device=devices.collective_device(group), dtype=torch.float64
        )
        parts[group.rank()] = total
        dist.all_reduce(parts, group=group)
        total = norm_of(parts.to(total.dtype), order).to(device)
    return total
