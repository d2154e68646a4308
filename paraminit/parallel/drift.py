"""Notice when the ranks that split a model's layers would silently train it wrongly.

They must have one batch. And each has a copy of the parameters that are left whole, whose gradients
nothing reduces: those are equal only if the plan has a style for all that sees a part of an output.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat.torch_ops import tensors_in
from paraminit._compat.torch_trace import untraced
from paraminit.errors import RankMismatchError
from paraminit.managed.laziness import some_of
from paraminit.ranks.checksum import Placed, checksum, signed
from paraminit.ranks.dtensor import is_dtensor, local
from paraminit.ranks.peers import Peers, world

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Of a gradient's norm. Kernels that add in any order stay far below it.
_TOLERANCE = 0.02


class FirstStep:
    """Compares inputs and gradients over `mesh` before the first two steps, and is then gone."""

    def __init__(
        self, model: nn.Module, copies: dict[str, nn.Parameter], mesh: "DeviceMesh"
    ) -> None:
        self._names, self._peers, self._ranks = list(copies), Peers([mesh.get_group()]), mesh.size()
        self._has_run = False
        self._gradients: dict[str, torch.Tensor] = {}
        self._handles = [
            model.register_forward_pre_hook(self._check, prepend=True, with_kwargs=True)
        ]
        for name, parameter in copies.items():
            hook = partial(self._note, name)
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def _note(self, name: str, parameter: Any) -> None:
        gradient = local(parameter.grad).float()
        self._gradients[name] = torch.stack([gradient.norm(), gradient.sum()])

    @untraced
    def _check(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._gradients or not self._has_run:
            self._compare_inputs(tensors_in((args, kwargs)))
            self._has_run = True
        if self._gradients:
            for handle in self._handles:
                handle.remove()
            self._compare_gradients()

    def _compare_inputs(self, inputs: list[torch.Tensor]) -> None:
        total = sum(
            checksum(Placed.whole(each.detach())) for each in inputs if not is_dtensor(each)
        )
        own = torch.tensor([signed(total)], device="cpu")
        highest, flipped = self._peers.reduce(torch.stack([own, ~own]), dist.ReduceOp.MAX)
        if any(_on_any_rank(highest != ~flipped)):
            raise RankMismatchError(
                f"The {self._ranks} neighbouring ranks that split each layer were given different "
                f"inputs. They share a batch: choose it by rank // {self._ranks}."
            )

    def _compare_gradients(self) -> None:
        absent = torch.zeros_like(next(iter(self._gradients.values())))
        own = torch.stack([self._gradients.get(name, absent) for name in self._names])
        highest, negated = self._peers.reduce(torch.stack([own, -own]), dist.ReduceOp.MAX)
        differs = _on_any_rank(((highest + negated) > _TOLERANCE * highest[:, :1]).any(1))
        if names := [name for name, flag in zip(self._names, differs, strict=True) if flag]:
            raise RankMismatchError(
                f"The first step gave {len(names)} parameter(s) ({some_of(names)}) other gradients "
                f"on each of the {self._ranks} neighbouring ranks that split a layer. Give those "
                "ranks one seed for dropout. If they have that, the plan lacks a style: pass it "
                "as tp_plan=, with 'replicated_with_grad_allreduce' for these modules."
            )


def _on_any_rank(flags: torch.Tensor) -> list[int]:
    """Each split sees its own batch and shards only, and all ranks must stop together."""
    return Peers([world()]).reduce(flags.int(), dist.ReduceOp.MAX).tolist()
