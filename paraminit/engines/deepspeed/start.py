"""Fill a lazy model inside `deepspeed.initialize`, once DeepSpeed has decided what this rank holds.

The engine's constructor cuts layers (AutoEP, then AutoTP), casts the model and moves it, broadcasts
each parameter within the ranks that share it, and at stage 3 partitions each one. The cuts, the
cast and the move are DeepSpeed's own code, run on the lazy model, so they are only recorded. In
place of the broadcast, the ranks of each group compare their recordings. A parameter that they
would compute alike is not sent, and any other is filled and sent as usual. Below stage 3 the model
is filled at that point. At stage 3 each rank fills its partitions when DeepSpeed would make them.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import zero, zero_start
from paraminit._compat.zero_partitions import Partitions
from paraminit.engines.deepspeed import filling, placement_keys
from paraminit.engines.deepspeed.config import read_config
from paraminit.engines.deepspeed.wrapping import Stock, wrapped
from paraminit.engines.interface import Filler
from paraminit.engines.tools import Tools
from paraminit.introspection import named
from paraminit.managed import waiting
from paraminit.managed.laziness import is_lazy
from paraminit.managed.targets import find_targets
from paraminit.modules.holdings import holder_of, registered, walk
from paraminit.ranks import peers

_this_thread = threading.local()


@dataclasses.dataclass
class _Start:
    """The state of one engine's start-up: the model, the tools to fill it, and the ZeRO stage."""

    model: nn.Module
    tools: Tools
    stage: int

    def fill_all(self) -> None:
        """Fill all that is still lazy in the model, on this rank alone."""
        if any(target.is_new for target in find_targets([self.model])):
            self.tools.fill([self.model], _fill_the_rest)

    def fill_whole(self, parameters: Iterable[torch.Tensor]) -> None:
        """Fill those of `parameters` that are lazy, whole and on this rank alone."""
        if lazy := self.by_name(filter(tape.is_pending, parameters)):
            self.tools.fill([holder_of(lazy)], _fill_the_rest)

    def by_name(self, parameters: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return `parameters` by their names in the model, or by number if they have no name."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return {names.get(id(p), f"parameter {n}"): p for n, p in enumerate(parameters)}

    def unproved(
        self, parameters: Iterable[torch.Tensor], group_of: Callable[[Any], dist.ProcessGroup]
    ) -> set[int]:
        """Return the ids of the parameters that their group's first rank must send.

        All ranks must call it.
        """
        by_group: dict[dist.ProcessGroup, dict[str, torch.Tensor]] = {}
        for name, parameter in self.by_name(parameters).items():
            by_group.setdefault(group_of(parameter), {})[name] = parameter
        comparisons = (self.tools.compare(tensors, group) for group, tensors in by_group.items())
        return {id(target.tensor) for result in comparisons for target in result.unproved}


def wait_for_engine(roots: list[nn.Module], tools: Tools, *, fills_on_use: bool) -> None:
    """Make `deepspeed.initialize` fill any of `roots` that it is given, and check its partitions.

    With `fills_on_use`, a module that runs before then is filled whole.
    """
    waiting.begin(roots, waiting.Wait(_watch_for_engines, tools, fills_on_use=fills_on_use))


def is_under_way() -> bool:
    """Return whether this thread is inside `filled_by_engine`."""
    return getattr(_this_thread, "start", None) is not None


@contextlib.contextmanager
def filled_by_engine(model: nn.Module, config: Any, tools: Tools) -> Iterator[None]:
    """Fill `model` while the `with` block constructs an engine for it.

    All ranks must enter it, whether or not their model is lazy. If the config has unknown keys that
    may move parameters, the model is filled whole beforehand.
    """
    settings, modules = read_config(config), [module for _, module in walk(model)]
    start = _this_thread.start = _Start(model, tools, settings.stage)
    try:
        if any(placement_keys.unknown_keys(settings)):
            with _all_ranks().together():
                start.fill_all()
            yield
        else:
            with _steps:
                yield
            start.fill_all()
    finally:
        _this_thread.start = None
    waiting.end(modules)


def _start_engine(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Wrap the engine's constructor, so that it fills a model that is waiting for it."""
    arguments = named(stock, *args, **kwargs).arguments
    if (wait := waiting.wait_of(arguments["model"])) is None:
        return stock(*args, **kwargs)
    _check_partitions(arguments["model"], arguments["mpu"])
    with filled_by_engine(arguments["model"], arguments["config"], wait.tools):
        stock(*args, **kwargs)


def _check_partitions(model: nn.Module, mpu: Any) -> None:
    """Raise if a parameter was partitioned over ranks that `mpu` gives different parameters.

    Such partitions would contain only one rank's values.
    """
    getters = ("get_sequence_data_parallel_group", "get_data_parallel_group")
    groups = [getattr(mpu, name)() for name in getters if hasattr(mpu, name)]
    if not groups:
        return
    replicas = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    for name, parameter in model.named_parameters():
        if zero.has_partition(parameter):
            ranks = dist.get_process_group_ranks(zero.group_of(parameter))
            if not replicas.issuperset(ranks):
                raise ValueError(
                    f"{name} was partitioned over ranks {ranks}, but by mpu= only ranks "
                    f"{sorted(replicas)} share it. Pass group=mpu.get_data_parallel_group() to "
                    "InitContext or materialize. Or build the model under InitContext(lazy=True, "
                    "deepspeed=config), and hand it straight to deepspeed.initialize."
                )


def _record_cuts(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Run AutoEP's or AutoTP's step under recording, if the model is lazy.

    New layers are recorded too, so they take no memory, and their draws advance the generator.
    """
    model = _this_thread.start.model
    if not is_lazy(model):
        return stock(*args, **kwargs)
    with _in_cuts, tape.record() as recording:
        recording.fills_on_use = True
        try:
            return stock(*args, **kwargs)
        finally:
            for holding in registered(walk(model)):
                tape.keep_lazy(holding.tensor)


def _move_cut(stock: Stock, layer: nn.Module, tensor: torch.Tensor) -> Any:
    """Wrap AutoTP's move of a layer's tensor, and give it a view if the tensor is lazy.

    DeepSpeed empties the tensor that it has moved, and an emptied parameter would no longer be
    lazy.
    """
    return stock(layer, tensor.detach() if tape.is_pending(tensor) else tensor)


def _send_the_unproved(stock: Stock, engine: Any) -> None:
    """Replace the engine's broadcast, and send only the parameters that may differ."""
    start: _Start = _this_thread.start
    if engine.dist_backend is None or any(map(zero.has_partition, start.model.parameters())):
        start.fill_all()
        return stock(engine)
    group_of: Any = functools.partial(zero.replica_group, engine)
    shared = [p for p in start.model.parameters() if group_of(p) is not None]
    unproved = start.unproved(shared, group_of)
    to_send = [parameter for parameter in shared if id(parameter) in unproved]
    with _all_ranks().together():
        if start.stage < 3:
            start.fill_all()
        else:
            start.fill_whole(to_send)
    for parameter in to_send:
        zero_start.broadcast(parameter, group_of(parameter))


def _partition(stock: Stock, init: Any, param_list: Any, *args: Any, **kwargs: Any) -> None:
    """Replace ZeRO-3's partitioning, and fill the proved parameters straight into partitions.

    The given order is kept, since it decides each `ds_id` and the order of DeepSpeed's collectives.
    """
    start: _Start = _this_thread.start
    parameters = list({id(p): p for p in param_list if not zero.has_partition(p)}.values())
    unproved = start.unproved(parameters, functools.partial(zero_start.partition_group, init))

    def is_left_to_deepspeed(parameter: torch.Tensor) -> bool:
        return id(parameter) in unproved or zero_start.was_made_in_zero_init(parameter)

    with _all_ranks().together():
        start.fill_whole(filter(is_left_to_deepspeed, parameters))
    # A rank whose fill fails goes on with DeepSpeed's collectives, in which the others wait for it.
    failure: Exception | None = None
    for is_left, run in itertools.groupby(parameters, is_left_to_deepspeed):
        if is_left:
            stock(init, list(run), *args, **kwargs)
        elif failure is None:
            stage = functools.partial(_stage_partitions, Partitions(init, filling.new_flat))
            try:
                start.tools.fill([holder_of(start.by_name(run))], stage)
            except Exception as error:
                failure = error
    with _all_ranks().together():
        if failure is not None:
            raise failure
        start.fill_all()  # the buffers
    start.tools.share_scales(start.model.modules(), [zero_start.group_of(init)])


def _all_ranks() -> peers.Peers:
    """Return all ranks as peers. All construct an engine, since that makes process groups."""
    return peers.Peers([peers.world()])


def _stage_partitions(partitions: Partitions, filler: Filler) -> None:
    """Ask `filler` for this rank's partition of each target, in the target's own dtype."""
    for target in filler.targets:
        write = functools.partial(filler.cut, target)
        partitions.add(target.name, target.tensor, target.tensor.dtype, write)
    filler.on_commit.append(partitions.commit)


def _fill_the_rest(filler: Filler) -> None:
    filler.fill_the_rest(None)


_watch_for_engines = wrapped(
    {zero_start.START: _start_engine}, lambda: not (is_under_way() or tape.is_recording())
)
_in_cuts = wrapped({zero_start.MOVE_CUT: _move_cut}, is_under_way)
_steps = wrapped(
    {
        zero_start.CUT_EXPERTS: _record_cuts,
        zero_start.CUT_LAYERS: _record_cuts,
        zero_start.BROADCAST: _send_the_unproved,
        zero_start.PARTITION: _partition,
    },
    lambda: is_under_way() and not tape.is_recording(),
)
