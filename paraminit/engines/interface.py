"""What the rest of paraminit asks of an engine. The defaults are those of using none."""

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
    """Each box of a whole tensor that this rank holds, with its memory; and who has the rest."""

    dtype: torch.dtype
    boxes: list[tuple[Region, Tensor]]
    groups: Groups = ()

    @staticmethod
    def of_range(shape: torch.Size, start: int, flat: Tensor, groups: Groups) -> "LocalShard":
        """For a rank that holds the flattened tensor's elements from `start` on."""
        boxes = []
        for box in boxes_of_range(shape, start, start + len(flat)):
            size = torch.Size(shape_of(box))
            boxes.append((box, flat[: size.numel()].view(size)))
            flat = flat[size.numel() :]
        return LocalShard(flat.dtype, boxes, groups)


class WholeTensor(NamedTuple):
    """A tensor as the model's code sees it. `like` has its dtype, device and `requires_grad`."""

    identity: Hashable
    shape: torch.Size
    like: Tensor
    local_shard: Callable[[str], AbstractContextManager[LocalShard]]
    """Takes the tensor's name, for errors."""


class Cut(NamedTuple):
    """A live tensor, and the regions of a tensor of the unmodified model that lie in it."""

    tensor: Tensor
    regions: Regions


class Table(NamedTuple):
    """What a module's parameters, buffers or children are in the unmodified model."""

    module: nn.Module
    attribute: str
    entries: dict[str, Any]


class Filler(Protocol):
    """Gives values to new memory. The model must see none of it before `on_commit` runs."""

    targets: list[Target]
    undo: ExitStack
    """What to run if the call fails, on this rank or another."""
    on_commit: list[Callable[[], object]]
    differing: list[str]
    """The names of the tensors that are not the same on all ranks. All have the same list."""
    tools: Tools

    def postpone(self) -> None:
        """Leave the model lazy and guarded. Its engine will fill it with `tools` as it starts."""

    def cut(self, target: Target, start: int, out: Tensor, *, later: bool = False) -> None:
        """Write the flattened target, from `start` on, into the flat `out`, in its dtype.

        With `later`, the values may arrive at any time before `on_commit`, so reads can overlap.
        """

    def fill_the_rest(self, device: torch.device | None) -> None:
        """Give every target that was not `cut` all that it holds: a DTensor its local part."""


class Fill(Protocol):
    def __call__(
        self,
        stage: Callable[[Filler], None],
        groups: Groups,
        shared: Callable[[Target], bool] | None = None,
        /,
    ) -> Any:
        """Run `stage` as one transaction, which fails on all ranks of `groups` or on none.

        Those ranks share the tensors that `shared` picks, by default every one.
        """


class Builder(Protocol):
    """An engine with its own config, as a block or `materialize` is given one."""

    @property
    def config(self) -> Any:
        """What a lazy model remembers, for `Engine.builder_of`."""

    @property
    def holds_two_dtypes(self) -> bool:
        """Whether some parameters can stay in float32."""

    def dtype(self, given: torch.dtype | None) -> torch.dtype:
        """The dtype that the engine trains. Raises if the caller's contradicts it."""

    def not_to_cast(self, model: nn.Module, dtype: torch.dtype) -> set[int]:
        """The ids of the parameters that the engine may want in float32."""

    def recording(
        self, tools: Tools, group: dist.ProcessGroup | None, meet: Callable[[], None], lazy: bool
    ) -> AbstractContextManager[None]:
        """Entered around a block's recording. A collective in it must come after `meet()`."""

    def leave_lazy(self, roots: list[nn.Module], tools: Tools) -> None:
        """Let the models of a lazy block go to the engine without `materialize`."""

    def fill(
        self,
        roots: list[nn.Module],
        fill: Fill,
        group: dist.ProcessGroup | None,
        device: torch.device | None,
    ) -> Any:
        """Give this rank its part of `roots`, now or when the engine starts. A collective."""


@dataclass(frozen=True)
class Setup:
    """What a recipe asks of its engine. `blaming(key)` turns an error into one about that key."""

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
    """The ranks that take different batches."""
    blaming: Callable[[str], AbstractContextManager[None]]
    model: nn.Module | None = None
    tensor_mesh: "DeviceMesh | None" = None
    expert_mesh: "DeviceMesh | None" = None
    """With `tensor_mesh`, what the model has yet to be split over."""

    def job_device(self) -> torch.device:
        if self.device is None:
            return devices.job_device(None, self.model)
        with self.blaming("materialize.device"):
            return devices.job_device(self.device, self.model)

    def new_mesh(self, **inner: int) -> "DeviceMesh":
        """All ranks: replicas if there are any, then shards, then neighbours along `inner`."""
        from torch.distributed.device_mesh import init_device_mesh

        shards = dist.get_world_size() // self.replicas // math.prod(inner.values())
        sizes = {"replicate": self.replicas} if self.replicas > 1 else {}
        sizes |= {"shard": shards, **inner}
        names = tuple(sizes) if len(sizes) > 1 else None
        return init_device_mesh(self.job_device().type, (*sizes.values(),), mesh_dim_names=names)


class Refusal(NamedTuple):
    """Settings that cannot work together, whatever the model."""

    key: str
    applies: Callable[[Setup], object]
    why: str


class Engine:
    """A way to spread a model over ranks. Override what differs from a plain model."""

    name: str
    """Its value of `sharding.engine`."""
    keys: tuple[str, ...] = ()
    """The other `sharding` keys that it takes."""
    refusals: tuple[Refusal, ...] = ()
    packages: tuple[str, ...] = ()
    """Where its hooks and its state are defined. A copy of the model leaves those out."""
    added_parameters: tuple[str, ...] = ()
    """Names of parameters that are the engine's, and not the model's."""
    added_attributes: tuple[str, ...] = ()
    """How the names begin that it keeps its own state under on modules."""

    # Tensors

    def owns(self, tensor: Tensor) -> bool:
        """Whether this engine has split `tensor`. Only then is it asked the next seven."""
        return False

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape

    def local_shard(self, tensor: Tensor, name: str) -> AbstractContextManager[LocalShard]:
        boxes = [(whole(tensor.shape), tensor)] if tensor.numel() else []
        return nullcontext(LocalShard(tensor.dtype, boxes))

    def destinations(self, tensor: Tensor) -> list[tuple[Region, Tensor]]:
        """All memory on this rank that new values for `tensor` must be written to."""
        with self.local_shard(tensor, "A tensor") as shard:
            return shard.boxes

    def partition_groups(self, tensor: Tensor) -> Groups:
        """The ranks that have its other parts, where no mesh says so."""
        return ()

    def is_released(self, tensor: Tensor) -> bool:
        """Whether operators cannot reach its values just now, outside `gathered`."""
        return False

    def gathered(self, parameters: Sequence[Tensor]) -> AbstractContextManager[Any]:
        return nullcontext()

    def adopt(self, parameters: list[nn.Parameter], like: Tensor) -> bool:
        """Split whole `parameters` in place as `like` is, if that is how this engine works."""
        return False

    def cuts(self, tensor: Tensor) -> list[Cut] | None:
        """If `tensor` is from one of `unmodified`'s tables: the live tensors behind it."""
        return None

    def is_per_rank(self, tensor: Tensor) -> bool:
        """Whether each rank is meant to have its own values for `tensor`."""
        return False

    def after_load(self, tensors: Sequence[Tensor]) -> None:
        """Update any copies that it keeps of these tensors, which were loaded in place."""

    # Modules

    def is_wrapper(self, module: nn.Module) -> bool:
        """Whether `module` is what this engine makes of a model or a block."""
        return False

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        """The model inside, if `module` is a wrapper whose child's name is part of no key."""
        return None

    def managing_call(self, module: nn.Module) -> str | None:
        """The call since which the module's parameters cannot be replaced, if there was one."""
        return None

    def taken_by(self, wrapper: nn.Module) -> Iterator[tuple[nn.Module, str, WholeTensor]]:
        """The parameters that `wrapper` has moved into its own memory, by module and key."""
        return iter(())

    def unmodified(self, model: nn.Module) -> Iterator[Table]:
        """Undo the engine's changes to names and shapes. The engine `owns` each new tensor."""
        return iter(())

    def held_by_other_ranks(self, module: nn.Module) -> Iterator[str]:
        """The names of the children that `module` has on other ranks only."""
        return iter(())

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        """For a tensor's `identity`, ranks that this engine keeps in step. The first one leads.

        Those of them that hold the same part of the tensor are meant to hold the same values.
        """
        return iter(())

    def buffer_replicas(self, model: nn.Module) -> Sequence[int] | None:
        """The ranks whose buffers stand for this rank's, if the others may hold other parts."""
        return None

    def compute_dtype(self, wrapper: nn.Module, outer: torch.dtype | None) -> torch.dtype | None:
        """What the parameters in `wrapper` are cast to for forward, given that for its parent."""
        return outer

    def reshard(self, wrapper: nn.Module) -> None:
        """Show the shards again, if a forward pass has left parameters gathered."""

    def forget(self, module: nn.Module) -> None:
        """Drop what the engine keeps about `module` outside it, so that it can be taken again."""

    def retie(self, modules: list[Named], undo: ExitStack) -> list[str]:
        """Mend the ties that splitting a lazy model broke. Returns a warning for each other one."""
        return []

    def check_loadable(self, wrapper: nn.Module, name: str) -> None:
        """Raise if a checkpoint cannot be loaded through `wrapper`."""

    def check_storable(self, wrapper: nn.Module) -> None:
        """Raise if this engine can never hold weights in low-precision storage."""

    # Blocks

    def builder(self, config: Any) -> Builder:
        """Read and check a config in the engine's own format."""
        raise NotImplementedError

    def builder_of(self, roots: list[nn.Module]) -> Builder | None:
        """For the config that a still lazy model was built with."""
        return None

    def start_process_group(self) -> None:
        """As a builder's collectives would. A rank whose config is wrong needs it to say so."""
        raise NotImplementedError

    def kept_out_of_block(self) -> AbstractContextManager[None]:
        """Entered around every recording, to turn off the engine's own way of building models."""
        return nullcontext()

    def after_constructor(self, module: nn.Module) -> None:
        """In a block, once `module` is built. Raises if that way has been turned on nonetheless."""

    # Recipes

    def check_rival(self, model: nn.Module, engine: str) -> None:
        """Raise if `model` is bound to this engine, and so cannot go to the one named."""

    def check(self, model: nn.Module, setup: Setup) -> None:
        """Raise what `distribute` would about the model, and change nothing."""

    def param_dtype(self, model: nn.Module, setup: Setup) -> torch.dtype | None:
        """What floating parameters will be cast to for forward, if anything."""
        return setup.param_dtype

    def device(self, model: nn.Module, setup: Setup) -> torch.device | None:
        """Where `model` will train. None leaves each tensor where it is."""
        return mesh_device(setup.mesh) if setup.mesh else setup.job_device()

    def join(self, setup: Setup) -> Groups:
        """Start the process group. Returns the ranks that share the model."""
        launcher.ensure_process_group(setup.job_device())
        return [peers.world()]

    def lay_out(self, model: nn.Module, setup: Setup) -> Setup:
        """`setup` with its meshes. Making one waits for all ranks, so it precedes the steps."""
        return setup

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        """Spread `model` over the ranks, give it values by `fill`, and return what to train."""
        raise NotImplementedError
