"""The interface between an engine and the rest of paraminit.

`Engine` lists all that paraminit asks of an engine, and its defaults describe a plain, unsharded
model. To fill a model, an engine calls a `Fill` with a "stage" function. That function gets a
`Filler`, and asks it for the values of this rank's shards. An engine with a config format of its
own, such as DeepSpeed, also provides a `Builder`.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paraminit.base.boxes import Region, boxes_of_range, shape_of, whole
from paraminit.engines.tools import Tools
from paraminit.managed.targets import Target
from paraminit.modules.repeats import Named
from paraminit.ranks import devices, launcher, peers
from paraminit.ranks.dtensor import mesh_device
from paraminit.weights.affine import Regions

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Groups = Sequence[dist.ProcessGroup]
EngineConfig: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str]"


class LocalShard(NamedTuple):
    """This rank's shard of a tensor.

    `boxes` pairs each box of the whole tensor that this rank holds with its memory. The ranks of
    `groups` hold the rest.
    """

    dtype: torch.dtype
    boxes: list[tuple[Region, Tensor]]
    groups: Groups = ()

    @staticmethod
    def of_range(shape: torch.Size, start: int, flat: Tensor, groups: Groups) -> "LocalShard":
        """Return the shard of a rank that holds the flattened tensor's elements from `start` on."""
        boxes = []
        for box in boxes_of_range(shape, start, start + len(flat)):
            size = torch.Size(shape_of(box))
            boxes.append((box, flat[: size.numel()].view(size)))
            flat = flat[size.numel() :]
        return LocalShard(flat.dtype, boxes, groups)


class WholeTensor(NamedTuple):
    """A tensor as the model's code sees it.

    `identity` is a key that is equal for tied tensors, usually the tensor's `id`. `like` is a
    tensor with the same dtype, device and `requires_grad`.
    """

    identity: Hashable
    shape: torch.Size
    like: Tensor
    local_shard: Callable[[str], AbstractContextManager[LocalShard]]
    """Lends this rank's shard for a `with` block. The argument is the tensor's name, for errors."""


class Cut(NamedTuple):
    """One piece of a split tensor of the unmodified model.

    `tensor` is a live tensor on this rank. `regions` says which boxes of the whole tensor it
    contains, and where.
    """

    tensor: Tensor
    regions: Regions


class Table(NamedTuple):
    """A module's dict of parameters, buffers or children, as it is in the unmodified model.

    `attribute` is the name of that dict on the module.
    """

    module: nn.Module
    attribute: str
    entries: dict[str, Any]


class Filler(Protocol):
    """Computes the targets' values into new memory.

    A "target" is one tensor of the model, with all of its names (managed/targets.py). The model
    must see none of the new memory before the `on_commit` steps run.
    """

    targets: list[Target]
    undo: ExitStack
    """The rollbacks to run if the call fails, on this rank or another."""
    on_commit: list[Callable[[], object]]
    """The steps to run once all ranks have succeeded."""
    differing: list[str]
    """The names of the tensors that are not the same on all ranks. All have the same list."""
    tools: Tools

    def postpone(self) -> None:
        """Leave the model lazy and unable to run. Its engine will fill it with `tools` later."""

    def cut(self, target: Target, start: int, out: Tensor, *, later: bool = False) -> None:
        """Write `len(out)` elements of the flattened target, from index `start` on, into `out`.

        `out` is 1-D, and the values are cast to its dtype. With `later`, they may arrive at any
        time before `on_commit`, so reads can overlap.
        """

    def fill_the_rest(self, device: torch.device | None) -> None:
        """Fill every target that was not `cut`: a DTensor's local shard, or else the whole tensor.

        Unsharded parameters and buffers go to `device`, or to the device of the model's mesh. With
        neither, they stay where they are.
        """


class Fill(Protocol):
    """The fill transaction (fill/transaction.py), already given its model and options."""

    def __call__(
        self,
        stage: Callable[[Filler], None],
        groups: Groups,
        shared: Callable[[Target], bool] | None = None,
        /,
    ) -> Any:
        """Run `stage` as one transaction, which fails on all ranks of `groups` or on none.

        Those ranks share the tensors that `shared` picks, by default all tensors.
        """


class Builder(Protocol):
    """An engine together with the config that was passed to `InitContext` or `materialize`."""

    @property
    def config(self) -> Any:
        """The config, which a lazy model remembers for `Engine.builder_of`."""

    @property
    def supports_two_dtypes(self) -> bool:
        """Whether some parameters can stay in float32."""

    def dtype(self, given: torch.dtype | None) -> torch.dtype:
        """Return the dtype that the engine trains in. Raise if `given` contradicts the config."""

    def not_to_cast(self, model: nn.Module, dtype: torch.dtype) -> set[int]:
        """Return the ids of the parameters that the engine may want in float32."""

    def recording(
        self, tools: Tools, group: dist.ProcessGroup | None, meet: Callable[[], None], lazy: bool
    ) -> AbstractContextManager[None]:
        """Return a context manager to enter around an `InitContext` block's recording.

        It must call `meet()` before any collective. Other ranks may be waiting in the block's own
        collectives (context/block_group.py), and `meet` returns once all ranks have called it.
        """

    def leave_lazy(self, roots: list[nn.Module], tools: Tools) -> None:
        """Let the models of a lazy `InitContext` block go to the engine without `materialize`."""

    def fill(
        self,
        roots: list[nn.Module],
        fill: Fill,
        group: dist.ProcessGroup | None,
        device: torch.device | None,
    ) -> Any:
        """Fill this rank's shards of `roots`, now or when the engine starts. All ranks must call
        it.
        """


@dataclass(frozen=True)
class Setup:
    """The settings that a recipe passes to its engine.

    `compiles` and `stores` say whether the recipe uses `torch.compile` and low-precision storage.
    `blaming(key)` is a context manager that attributes an error to that key of the recipe.
    """

    blocks: Any
    replicas: int
    tensor_parallel: int
    expert_parallel: int
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    reshard_after_forward: bool
    deepspeed: Any
    device: str | None
    compiles: bool
    stores: bool
    mesh: "DeviceMesh | None"
    """The data-parallel mesh, whose ranks take different batches."""
    blaming: Callable[[str], AbstractContextManager[None]]
    model: nn.Module | None = None
    tensor_mesh: "DeviceMesh | None" = None
    expert_mesh: "DeviceMesh | None" = None
    """This and `tensor_mesh` are the meshes that the model has yet to be split over."""

    def job_device(self) -> torch.device:
        """Return the device that this rank trains on, and make it the current device."""
        if self.device is None:
            return devices.job_device(None, self.model)
        with self.blaming("materialize.device"):
            return devices.job_device(self.device, self.model)

    def new_mesh(self, **inner: int) -> "DeviceMesh":
        """Return a mesh of all ranks. All ranks must call it.

        Its axes are "replicate" if there are replicas, then "shard", then the axes named in
        `inner`.
        """
        from torch.distributed.device_mesh import init_device_mesh

        shards = dist.get_world_size() // self.replicas // math.prod(inner.values())
        sizes = {"replicate": self.replicas} if self.replicas > 1 else {}
        sizes |= {"shard": shards, **inner}
        names = tuple(sizes) if len(sizes) > 1 else None
        return init_device_mesh(self.job_device().type, (*sizes.values(),), mesh_dim_names=names)


class Refusal(NamedTuple):
    """A combination of recipe settings that an engine refuses, whatever the model.

    If `applies(setup)` is true, the error names the recipe's `key` and gives `why`.
    """

    key: str
    applies: Callable[[Setup], object]
    why: str


class Engine:
    """A way to spread a model over ranks. Override what differs from a plain model."""

    name: str
    """The value of `sharding.engine` that selects this engine."""
    keys: tuple[str, ...] = ()
    """The other `sharding` keys that this engine takes."""
    refusals: tuple[Refusal, ...] = ()
    packages: tuple[str, ...] = ()
    """The packages that define this engine's hooks and state, which a copy of the model omits."""
    added_parameters: tuple[str, ...] = ()
    """The names of the parameters that this engine adds to a model."""
    added_attributes: tuple[str, ...] = ()
    """Prefixes of the attributes that this engine adds to modules."""

    # Tensors

    def owns(self, tensor: Tensor) -> bool:
        """Return whether this engine has sharded `tensor`.

        The methods from `whole_shape` to `cuts` are called only for tensors that the engine owns.
        """
        return False

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        """Return the shape that `tensor` had before it was sharded."""
        return tensor.shape

    def local_shard(self, tensor: Tensor, name: str) -> AbstractContextManager[LocalShard]:
        """Return a context manager that lends this rank's shard. `name` is for errors."""
        boxes = [(whole(tensor.shape), tensor)] if tensor.numel() else []
        return nullcontext(LocalShard(tensor.dtype, boxes))

    def destinations(self, tensor: Tensor) -> list[tuple[Region, Tensor]]:
        """Return all memory on this rank that new values for `tensor` must be written to."""
        with self.local_shard(tensor, "A tensor") as shard:
            return shard.boxes

    def partition_groups(self, tensor: Tensor) -> Groups:
        """Return the groups that hold the rest of `tensor`, unless a mesh already says so."""
        return ()

    def is_released(self, tensor: Tensor) -> bool:
        """Return whether operators can reach the values of `tensor` only inside `gathered`."""
        return False

    def gathered(self, parameters: Sequence[Tensor]) -> AbstractContextManager[Any]:
        """Return a context manager that gathers `parameters`. All ranks must enter it."""
        return nullcontext()

    def adopt(self, parameters: list[nn.Parameter], like: Tensor) -> bool:
        """Shard whole `parameters` in place in the same way as `like`, if this engine can.

        Return whether it did.
        """
        return False

    def cuts(self, tensor: Tensor) -> list[Cut] | None:
        """Return the live tensors behind a handle from `unmodified`, or None for other tensors."""
        return None

    def is_per_rank(self, tensor: Tensor) -> bool:
        """Return whether each rank is meant to have its own values for `tensor`."""
        return False

    def after_load(self, tensors: Sequence[Tensor]) -> None:
        """Update any copies that this engine keeps of `tensors`, which were loaded in place."""

    # Modules

    def is_wrapper(self, module: nn.Module) -> bool:
        """Return whether `module` is this engine's wrapper of a model or a unit."""
        return False

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        """Return the model inside `module`, or None if `module` is not such a wrapper.

        This is for wrappers whose child's name should be left out of state dict keys.
        """
        return None

    def managing_call(self, module: nn.Module) -> str | None:
        """Return the name of the call that has taken over the module's parameters, or None.

        After such a call, as after `fully_shard`, the parameters cannot be replaced.
        """
        return None

    def taken_by(self, wrapper: nn.Module) -> Iterator[tuple[nn.Module, str, WholeTensor]]:
        """Yield the parameters that `wrapper` has moved into its own memory, by module and key."""
        return iter(())

    def unmodified(self, model: nn.Module) -> Iterator[Table]:
        """Yield the tables that undo this engine's changes to names and shapes.

        The engine `owns` each handle in them.
        """
        return iter(())

    def held_by_other_ranks(self, module: nn.Module) -> Iterator[str]:
        """Yield the names of the children that `module` has on other ranks only."""
        return iter(())

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        """Yield a tensor's `identity` with each set of ranks that this engine keeps in step for it.

        The first rank of a set leads. Ranks of a set that hold the same shard are meant to hold the
        same values.
        """
        return iter(())

    def buffer_replicas(self, model: nn.Module) -> Sequence[int] | None:
        """Return the ranks that hold replicas of this rank's buffers.

        Return None unless other ranks may hold different parts of those buffers.
        """
        return None

    def compute_dtype(self, wrapper: nn.Module, outer: torch.dtype | None) -> torch.dtype | None:
        """Return the dtype that the parameters in `wrapper` are cast to for forward.

        `outer` is that dtype for the enclosing module.
        """
        return outer

    def reshard(self, wrapper: nn.Module) -> None:
        """Put the shards back in place, if a forward pass has left parameters gathered."""

    def forget(self, module: nn.Module) -> None:
        """Drop this engine's outside state about `module`, so that it can be sharded again."""

    def retie(self, modules: list[Named], undo: ExitStack) -> list[str]:
        """Restore the ties that sharding a lazy model broke. Return a warning for each lost tie."""
        return []

    def check_loadable(self, wrapper: nn.Module, name: str) -> None:
        """Raise if a checkpoint cannot be loaded through `wrapper`."""

    def check_storable(self, wrapper: nn.Module) -> None:
        """Raise if this engine can never hold weights in low-precision storage."""

    # `InitContext` blocks

    def builder(self, config: Any) -> Builder:
        """Read and check a config in the engine's own format."""
        raise NotImplementedError

    def builder_of(self, roots: list[nn.Module]) -> Builder | None:
        """Return the builder for the config that a still lazy model was built with, or None."""
        return None

    def start_process_group(self) -> None:
        """Start the process group, as a builder would before its collectives.

        A rank whose config is wrong has no builder, but needs the group to tell the other ranks.
        """
        raise NotImplementedError

    def kept_out_of_block(self) -> AbstractContextManager[None]:
        """Return a context manager that turns off the engine's own way of building models.

        It is entered around every recording. For DeepSpeed it keeps `zero.Init` out.
        """
        return nullcontext()

    def after_constructor(self, module: nn.Module) -> None:
        """Handle a `module` that has just been built in an `InitContext` block.

        Raise if the engine's own way of building models has been turned on after all.
        """

    # Recipes

    def check_rival(self, model: nn.Module, engine: str) -> None:
        """Raise if `model` was built for this engine, and so cannot go to `engine`."""

    def check(self, model: nn.Module, setup: Setup) -> None:
        """Raise any error about the model that `distribute` would raise, but change nothing."""

    def param_dtype(self, model: nn.Module, setup: Setup) -> torch.dtype | None:
        """Return the dtype that floating parameters will be cast to for forward, or None."""
        return setup.param_dtype

    def device(self, model: nn.Module, setup: Setup) -> torch.device | None:
        """Return the device that `model` will train on, or None to leave its tensors in place."""
        return mesh_device(setup.mesh) if setup.mesh else setup.job_device()

    def join(self, setup: Setup) -> Groups:
        """Start the process group, and return the groups that share the model."""
        launcher.ensure_process_group(setup.job_device())
        return [peers.world()]

    def lay_out(self, model: nn.Module, setup: Setup) -> Setup:
        """Return `setup` with its meshes. All ranks must call it.

        Making a mesh waits for all ranks, so this runs before the recipe's steps.
        """
        return setup

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        """Spread `model` over the ranks, give it values by `fill`, and return what to train."""
        raise NotImplementedError
