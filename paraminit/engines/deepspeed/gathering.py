"""Make `GatheredParameters` work in an `InitContext` block that takes the place of `zero.Init`.

Under `zero.Init` a parameter has the same value on all ranks. That is the first rank's value, until
a gathering (a `with GatheredParameters(...)` block) ends and its `modifier_rank` sends its own.
Under `InitContext` each rank records a whole parameter, and the partitions are made from the first
rank's recording. So a gathering has two things to do. On entry, the other ranks take the first
rank's value, since the constructor may read it. On exit, the first rank takes the modifier's value.
Nothing is sent if the recordings are equal. A rank that was sent a value drops it on exit, so it
never holds more than the parameters that are gathered at the time.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import torch_ops, zero, zero_layouts, zero_start
from paraminit._compat.targets import PatchPoint
from paraminit._compat.torch_module import parameters_of
from paraminit.base.boxes import whole
from paraminit.base.raw import as_bytes
from paraminit.engines.deepspeed.wrapping import Stock, wrapped
from paraminit.engines.tools import Compare
from paraminit.introspection import named
from paraminit.ranks import devices, peers
from paraminit.tape.lifecycle import is_in_lazy_model

_this_thread = threading.local()
_GATHERING = "_paraminit_gathering"


@dataclasses.dataclass(frozen=True)
class PartitionRanks:
    """The ranks that `zero.Init` would have partitioned the block's parameters over."""

    group: dist.ProcessGroup | None
    """None stands for all ranks."""
    compare: Compare
    meet: Callable[[], None]
    """Waits until all ranks have left the `InitContext` block's own collectives."""
    keep_sent: bool
    """Whether each rank keeps the values that it was sent.

    This is needed if the model stays lazy. Its groups are then chosen later, and any rank may turn
    out to be the first rank of one.
    """

    def share(self, parameters: list[nn.Parameter], source: int) -> None:
        """Give every rank the values of rank `source` of the group. All ranks must call it."""
        group = self.group or peers.world()
        tensors = {str(number): parameter for number, parameter in enumerate(parameters)}
        with peers.as_a_step():
            with torch_ops.plain_torch():
                self.meet()
                comparison = self.compare(tensors, group, tensors if source else ())
            for target in comparison.unproved:
                value = _value_on(source, target.tensor, group)
                if group.rank() != source:
                    target.tensor.data.copy_(value)


@dataclasses.dataclass
class _Gathering:
    """The work that is added to the entry and exit of one `GatheredParameters` block."""

    ranks: PartitionRanks
    parameters: list[nn.Parameter]
    modifier: int | None
    drop_sent: Callable[[], None] = lambda: None

    def enter(self) -> None:
        self.drop_sent = tape.snapshot(self.parameters)
        self.ranks.share(self.parameters, 0)

    def exit(self) -> None:
        if self.modifier is not None and (self.modifier != 0 or self.ranks.keep_sent):
            self.ranks.share(self.parameters, self.modifier)
        if not self.ranks.keep_sent and dist.get_rank(self.ranks.group) != 0:
            self.drop_sent()


@contextlib.contextmanager
def as_under_zero_init(ranks: PartitionRanks) -> Iterator[None]:
    """Patch `GatheredParameters` for the length of a recording on this thread."""
    _this_thread.ranks, _this_thread.built = ranks, WeakIdKeyDictionary()
    try:
        with _patches:
            yield
    finally:
        _this_thread.ranks = _this_thread.built = None


def note_built(module: nn.Module) -> None:
    """Record that `zero.Init` would have partitioned the module's own parameters by now.

    It does so when the module's constructor returns. Until then, each rank has its own values.
    """
    if getattr(_this_thread, "ranks", None):
        parameters = filter(torch.is_tensor, parameters_of(module).values())
        _this_thread.built.update((parameter, True) for parameter in parameters)


def _to_empty(stock: Stock, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Count the parameters that replace built ones as built, as in `nn.utils.skip_init`."""
    built = _this_thread.built
    names = [name for name, parameter in module.named_parameters() if parameter in built]
    result = stock(module, *args, **kwargs)
    built.update((module.get_parameter(name), True) for name in names)
    return result


def _value_on(source: int, parameter: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Broadcast rank `source`'s value of `parameter`, and return it on the CPU."""
    with torch_ops.plain_torch():
        value = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
        if group.rank() == source and tape.is_pending(parameter):
            tape.source_of(parameter).read(whole(parameter.shape), value)
        elif group.rank() == source:
            value.copy_(parameter.detach())
        raw = as_bytes(value).to(devices.collective_device(group))
        dist.broadcast(raw, group=group, group_src=source)
        return raw.cpu().view(value.dtype).view(value.shape)


def _construct(stock: Stock, block: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap `GatheredParameters.__init__`, and attach a `_Gathering` for the recorded parameters."""
    call = named(stock, block, *args, **kwargs)
    arguments, ranks = call.arguments, _this_thread.ranks
    if not arguments["enabled"]:
        return stock(block, *args, **kwargs)
    is_many = isinstance(arguments["params"], Iterable) and not torch.is_tensor(arguments["params"])
    arguments["params"] = list(arguments["params"]) if is_many else [arguments["params"]]
    stock(*call.args, **call.kwargs)
    parameters = list({id(p): p for p in arguments["params"] if _is_ours(p, ranks)}.values())
    if arguments["fwd_module"] is not None:
        import deepspeed

        for parameter in parameters:
            deepspeed.zero.register_external_parameter(arguments["fwd_module"], parameter)
    if parameters and dist.is_initialized():
        setattr(block, _GATHERING, _Gathering(ranks, parameters, arguments["modifier_rank"]))


def _is_ours(parameter: object, ranks: PartitionRanks) -> bool:
    """Return whether a gathering has to share `parameter`, as one that `zero.Init` partitions.

    A tensor-parallel shard differs between ranks, so it counts only if `InitContext` has `group=`.
    """
    if not isinstance(parameter, nn.Parameter) or zero.has_partition(parameter):
        return False
    # A parameter of a lazy model was built in an earlier `InitContext` block.
    if parameter not in _this_thread.built and not is_in_lazy_model(parameter):
        return False
    return ranks.group is not None or not zero_layouts.is_marked_as_split(parameter)


def _enter(stock: Stock, block: Any) -> Any:
    if gathering := getattr(block, _GATHERING, None):
        gathering.enter()
    return stock(block)


def _exit(stock: Stock, block: Any, kind: type[BaseException] | None, *details: Any) -> Any:
    if kind is None and (gathering := getattr(block, _GATHERING, None)):
        gathering.exit()
    return stock(block, kind, *details)


_patches = wrapped(
    {
        zero_start.GATHER: _construct,
        zero_start.ENTER_GATHERING: _enter,
        zero_start.EXIT_GATHERING: _exit,
        PatchPoint("torch.nn", "Module.to_empty"): _to_empty,
    },
    lambda: getattr(_this_thread, "ranks", None),
)
