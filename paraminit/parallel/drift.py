"""Keep the copies of whole parameters equal under tensor parallelism, or raise.

Each rank that splits a layer has its own copy of the parameters that the plan leaves whole, and
nothing reduces their gradients. So they are compared at two points of every step:

- Before an optimizer steps, the gradients. Copies that differ by rounding, as after a kernel that
  adds in any order, get the first rank's gradient. A larger difference is a mistake, and raises.
- Before the next forward pass, the values and the inputs. This finds what an update without an
  optimizer, or an edit on one rank, has done.

Both compare one checksum for each tensor. Only gradients whose checksums differ are sent.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paraminit._compat.torch_ops import tensors_in_tree
from paraminit._compat.torch_trace import untraced
from paraminit.base.raw import as_bytes
from paraminit.errors import RankMismatchError
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import join
from paraminit.parallel.clipping import norm_of
from paraminit.ranks.checksum import Placed, checksum, signed
from paraminit.ranks.dtensor import is_dtensor, local, ranks_along_axes
from paraminit.ranks.peers import Peers, groups_of
from paraminit.weights.hashing import hash_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The tolerated difference, as a share of a gradient's norm. Nondeterministic kernels stay far below
# it.
_TOLERANCE = 0.02
# A further allowance, as a share of the largest gradient's norm. A gradient that is zero but for
# rounding has no significant digits to compare.
_NOISE = 1e-5
_UNUSED_HOOKS: list[Any] = []


class Copies:
    """Hooks that compare a sharded model's replicated parameters, for as long as the model lives.

    The ranks of the mesh `split` hold the replicas. The ranks of `data` take other batches, and
    raise together with them.
    """

    def __init__(
        self, model: nn.Module, split: "DeviceMesh", data: "DeviceMesh", *, compare_inputs: bool
    ) -> None:
        self._ranks, self._compares_inputs = split.size(), compare_inputs
        self._split = Peers(groups_of(split))
        self._everyone = Peers([*groups_of(split), *groups_of(data)])
        self._parameters = dict(model.named_parameters())
        neighbours = set(split.mesh.flatten().tolist())
        self._whole = {n: p for n, p in self._parameters.items() if _is_whole(p, neighbours)}
        self._unhooked = list(self._parameters.values())
        self._has_run = self._may_have_changed = False

        model.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        for prefix, module in model.named_modules():
            module.register_load_state_dict_post_hook(functools.partial(self._after_load, prefix))
        handle = register_optimizer_step_pre_hook(_weakly(self._before_step))
        # A dead model's hook is removed only here, when the next model is set up. The garbage
        # collector may run while an optimizer is looping over its hooks.
        while _UNUSED_HOOKS:
            _UNUSED_HOOKS.pop().remove()
        weakref.finalize(self, _UNUSED_HOOKS.append, handle)

    def _after_load(self, prefix: str, module: nn.Module, _: object) -> None:
        """Track the new parameters after a load with `assign=True` has replaced them."""
        self._may_have_changed = True
        for key, parameter in module.named_parameters(recurse=False):
            if self._parameters.get(name := join(prefix, key), parameter) is not parameter:
                self._parameters[name] = parameter
                self._unhooked.append(parameter)
                if name in self._whole:
                    self._whole[name] = parameter

    def _hook_trained_parameters(self) -> None:
        """Hook each parameter that has become trainable.

        A frozen parameter cannot take a hook, and may be unfrozen at any step.
        """
        for parameter in (p for p in self._unhooked if p.requires_grad):
            parameter.register_post_accumulate_grad_hook(_weakly(self._note_gradient))
        self._unhooked = [p for p in self._unhooked if not p.requires_grad]

    def _note_gradient(self, parameter: Tensor) -> None:
        self._may_have_changed = True

    @untraced
    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        """Compare values and inputs in the first forward, and when training after a change."""
        self._hook_trained_parameters()
        if self._has_run and not (self._may_have_changed and torch.is_grad_enabled()):
            return
        self._has_run, self._may_have_changed = True, False
        inputs = tensors_in_tree((*args, *kwargs.values())) if self._compares_inputs else []
        total = sum(checksum(Placed.whole(x.detach())) for x in inputs if not is_dtensor(x))
        trained = {name: p for name, p in self._whole.items() if p.requires_grad}
        differs = self._differ([*trained.values()], signed(total))
        *values_differ, inputs_differ = self._on_any_rank(differs)
        if inputs_differ:
            raise RankMismatchError(
                f"The {self._ranks} neighbouring ranks that split each layer were given different "
                f"inputs. They share a batch: choose it by rank // {self._ranks}."
            )
        self._refuse(list(trained), values_differ, "values")

    @untraced
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Equalize the replicas' gradients before an optimizer of this model uses them."""
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if stepped.isdisjoint(map(id, self._parameters.values())):
            return None
        self._may_have_changed = True
        copies = {name: p for name, p in self._whole.items() if id(p) in stepped}
        # `args` begins with the optimizer. A closure computes the gradients inside the step.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._equalize_gradients(copies)
            return None

        def closure_then_equalize() -> Any:
            loss = closure()
            self._equalize_gradients(copies)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_equalize, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_equalize}

    @torch.no_grad()
    def _equalize_gradients(self, copies: dict[str, nn.Parameter]) -> None:
        """Copy the first rank's gradients over any that differ by rounding. Raise for others."""
        if not copies:
            return
        gradients = [None if p.grad is None else local(p.grad) for p in copies.values()]
        is_wrong = torch.zeros(len(copies), dtype=torch.bool, device="cpu")
        if unequal := self._differ(gradients).nonzero().flatten().tolist():
            floor = _NOISE * max((_norm(g) for g in gradients if g is not None), default=0)
            parameters = list(copies.values())
            for index in unequal:
                gradient = gradients[index]
                gradient = (
                    torch.zeros_like(local(parameters[index])) if gradient is None else gradient
                )
                first = self._split.broadcast_tensor(gradient).to(gradient.device)
                size = _norm(first)
                one_is_finite = math.isfinite(_norm(gradient)) != math.isfinite(size)
                if one_is_finite or _norm(gradient - first) > _TOLERANCE * size + floor:
                    is_wrong[index] = True
                else:
                    gradient.copy_(first)
        self._refuse(list(copies), self._on_any_rank(is_wrong), "gradients")

    def _differ(self, tensors: Sequence[Tensor | None], *numbers: int) -> Tensor:
        """Return, for each tensor and then each number, whether it differs within `split`."""
        hashes = torch.tensor([0] * len(tensors) + list(numbers), dtype=torch.int64, device="cpu")
        if sums := {i: _hash(local(t)) for i, t in enumerate(tensors) if t is not None}:
            device = next(iter(sums.values())).device
            hashes[list(sums)] = torch.stack([value.to(device) for value in sums.values()]).cpu()
        highest, flipped = self._split.reduce(torch.stack([hashes, ~hashes]), dist.ReduceOp.MAX)
        return highest != ~flipped

    def _on_any_rank(self, flags: Tensor) -> list[int]:
        """Return which flags are set on any rank.

        Each `split` group sees only its own batch and shards, but all ranks must stop together.
        """
        return self._everyone.reduce(flags.int(), dist.ReduceOp.MAX).tolist()

    def _refuse(self, names: list[str], flags: list[int], what: str) -> None:
        if wrong := [name for name, flag in zip(names, flags, strict=True) if flag]:
            raise RankMismatchError(
                f"{len(wrong)} whole parameter(s) ({some_of(wrong)}) have different {what} on the "
                f"{self._ranks} ranks that split a layer. Give those ranks one batch and one seed "
                "for dropout, and update their copies alike, with a torch.optim.Optimizer. If "
                "that is so, the plan lacks a style: pass it as tp_plan=, with "
                "'replicated_with_grad_allreduce' for these modules."
            )


def _is_whole(parameter: Any, neighbours: set[int]) -> bool:
    """Return whether all of `neighbours` hold the same shard of `parameter`."""
    if not is_dtensor(parameter):
        return True
    axes = zip(parameter.placements, ranks_along_axes(parameter.device_mesh), strict=True)
    return all(p.is_replicate() or len(neighbours & set(ranks)) < 2 for p, ranks in axes)


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a bound method as a hook that does not keep its object, and so the model, alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) else None


def _hash(tensor: Tensor) -> Tensor:
    """Hash `tensor` on its own device.

    Each bit counts by its position, so rounding errors do not cancel out.
    """
    blocks = hash_of(as_bytes(tensor.detach().contiguous()))
    return (blocks * (2 * torch.arange(len(blocks), device=blocks.device) + 1)).sum()


def _norm(tensor: Tensor) -> float:
    return norm_of(tensor, 2).item()
