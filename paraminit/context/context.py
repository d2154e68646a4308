"""`InitContext`: the block in which models are built without their values."""

import contextlib
import functools
import gc
import time
import weakref
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, tape
from paraminit.base import interrupts
from paraminit.base.collector import no_full_collections
from paraminit.context import sharded_init  # noqa: F401 (it registers its patches)
from paraminit.context.adoption import Settings, adopt
from paraminit.context.block_group import BlockGroup
from paraminit.context.constructors import watching
from paraminit.context.materialize import materialize_all
from paraminit.engines.interface import Engine, EngineConfig
from paraminit.fill.report import Report
from paraminit.fill.transaction import Options
from paraminit.modules.holdings import registered, roots_of, walk
from paraminit.modules.selector import Selector, matcher
from paraminit.ranks import peers
from paraminit.ranks.devices import DeviceLike, resolve_device, use_device
from paraminit.tape.current import current_block
from paraminit.weights.deferral import files_deferred

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class InitContext(contextlib.ContextDecorator):
    """Build models as plain PyTorch would on the CPU, and compute only the values that are kept.

    Works as a context manager and as a decorator. Blocks may nest: each module takes the `device`,
    `dtype` and `keep_fp32` of the innermost block that gave one, and the outermost decides `lazy`,
    `deepspeed` and `group`.

    Args:
        device: Where parameters and buffers go. `"auto"` is this rank's accelerator, or else the
            CPU. By default they stay where the constructors put them, or go to a default device
            that was set around the block.
        dtype: What floating parameters are cast to, once, when the outermost block ends.
        lazy: Leave the models without values, for `materialize` to fill after sharding.
        keep_fp32: Modules or parameters that `dtype` leaves alone: classes, class names, name
            patterns or a predicate.
        deepspeed: A DeepSpeed config, as a dict or a path. Models get its precision and, under
            stage 3, ready partitions. `dtype` settles a precision of `"auto"`. Models that
            DeepSpeed is going to split (AutoTP, AutoEP) stay lazy until `deepspeed.initialize`, or
            their first use.
        group: The ranks that run this block together, which makes it a collective. They start
            from the first rank's random stream, and split the search that a `trunc_normal_` with
            tight bounds needs. If one fails, all raise. Under ZeRO-3 they share the partitions.

    Attributes:
        report: Without `lazy`, the report of the last block that ended.
    """

    def __init__(
        self,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        *,
        lazy: bool = False,
        keep_fp32: "Selector | None" = None,
        deepspeed: "EngineConfig | None" = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._is_collective = deepspeed is not None and not lazy
        if group is not None:
            peers.check_group(group)
        self._group = group
        is_nested = current_block.context is not None  # then the outer block sends the errors
        with self._failing_together(), BlockGroup(None if is_nested else group).sending_errors():
            _check_arguments(device, dtype)
            self._builder = None if deepspeed is None else _engine().builder(deepspeed)
            if self._builder:
                dtype = self._builder.dtype(dtype)
            self._keep_fp32 = matcher(keep_fp32) if keep_fp32 else None
        self.device, self.dtype, self.lazy = device, dtype, lazy
        self.report: Report | None = None

    def _failing_together(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that raises an error on all the ranks that wait for this rank.

        Ranks wait for each other at the end of a block that has `deepspeed` and is not lazy.
        """
        if not self._is_collective:
            return contextlib.nullcontext()
        if (group := self._group) is not None:
            return peers.failing_together(lambda: [group])
        return peers.failing_together(lambda: peers.launched_job(_engine().start_process_group))

    def post_init(self, module: nn.Module) -> None:
        """Called once for each module, when its most derived constructor has returned.

        It runs inside the block, so what it does to tensors is recorded like the constructor.
        """

    def __enter__(self) -> "InitContext":
        build: _Build | None = current_block.context
        if build is None:
            current_block.context = _Build(self)
            return self
        if self._builder not in (None, build.levels[0][0]._builder):
            raise ValueError("deepspeed= belongs on the outermost InitContext. Move it there.")
        if self._group not in (None, build.levels[0][0]._group):
            raise ValueError("group= belongs on the outermost InitContext. Move it there.")
        outer = build.levels[-1][1]
        device = outer.device if self.device is None else use_device(self.device)
        settings = Settings(device, self.dtype or outer.dtype, self._keep_fp32 or outer.keep_fp32)
        build.levels.append((self, settings))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        build: _Build = current_block.context
        if len(build.levels) > 1:
            try:
                if error is None:
                    build.watch.catch_up()
            finally:
                build.levels.pop()
            return
        build.stack.__exit__(kind, error, traceback)


class _Build:
    """The state of one thread's outermost `InitContext` block, and of the blocks nested in it.

    `levels` has each open context with its settings, outermost first. The constructor enters all
    that a block needs, in order, and closing `stack` ends the block.
    """

    def __init__(self, context: InitContext) -> None:
        self._began, self._block_group = time.perf_counter(), BlockGroup(context._group)
        self._nested_settings: dict[int, tuple[weakref.ref[nn.Module], Settings]] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            stack.push(functools.partial(_restore_grad_mode, torch.is_grad_enabled()))
            stack.enter_context(context._failing_together())
            # Set the current device before any collective needs it.
            with self._block_group.sending_errors():
                device = _outer_device() if context.device is None else use_device(context.device)
            self.levels = [(context, Settings(device, context.dtype, context._keep_fp32))]
            stack.enter_context(self._block_group.block())
            stack.push(self._finish)
            if builder := context._builder:
                tools, meet = Options().tools(), self._block_group.wait
                stack.enter_context(builder.recording(tools, context._group, meet, context.lazy))
            stack.enter_context(no_full_collections())
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            self.tape = stack.enter_context(tape.record())
            self.tape.search = self._block_group.search
            stack.callback(setattr, self.tape, "search", None)
            stack.enter_context(files_deferred(self.tape))
            for engine in engines.ENGINES:
                stack.enter_context(engine.kept_out_of_block())
            self.watch = stack.enter_context(watching(_on_built))
            self.stack = stack.pop_all()

    def on_built(self, module: nn.Module) -> None:
        """Run the engines' hooks and each open context's `post_init` on a new module."""
        for engine in engines.ENGINES:
            engine.after_constructor(module)
        if len(self.levels) > 1:
            self._nested_settings[id(module)] = weakref.ref(module), self.levels[-1][1]
        for context in {id(context): context for context, _ in reversed(self.levels)}.values():
            context.post_init(module)

    def _finish(self, kind: type[BaseException] | None, *_: object) -> None:
        """End the block: unless it failed, adopt its modules, and fill them if it is not lazy."""
        current_block.context = None
        if kind is not None:
            return
        context, roots = self.levels[0][0], self._adopt_modules()
        self.tape.seconds = time.perf_counter() - self._began
        builder = context._builder
        if not context.lazy:
            group = context._group if builder else None
            self._block_group.wait()
            with context._failing_together():
                context.report = materialize_all(roots, Options(), builder=builder, group=group)
        elif builder:
            builder.leave_lazy(roots, Options().tools())

    @no_full_collections()
    def _adopt_modules(self) -> list[nn.Module]:
        """Adopt the modules that were built in the block, and return their roots."""
        context, settings = self.levels[0]
        if context._builder and sum(map(_has_tensors, roots_of(self.watch.modules))) > 1:
            gc.collect()  # otherwise a dropped module might be alive on some ranks only
        roots = roots_of(self.watch.modules)
        adopt(roots, self._settings_of, settings, self.tape, context._builder)
        return roots

    def _settings_of(self, module: nn.Module) -> Settings | None:
        """Return the settings of the nested block that built `module`, if there was one."""
        entry = self._nested_settings.get(id(module))
        return entry[1] if entry and entry[0]() is module else None


def _engine() -> Engine:
    return engines.named("deepspeed")


def _check_arguments(device: DeviceLike | None, dtype: torch.dtype | None) -> None:
    if isinstance(device, torch.dtype) or callable(device):
        raise TypeError(
            f"device={device!r} is not a device. Name the argument, as in "
            "InitContext(dtype=...), and keep the parentheses in @InitContext()."
        )
    if dtype is not None and dtype not in _DTYPES:
        raise (ValueError if isinstance(dtype, torch.dtype) else TypeError)(
            f"dtype={dtype!r} is not one of {', '.join(map(str, _DTYPES))}. "
            "For float8 storage, use apply_layerwise_upcasting."
        )
    if device is not None and device != "auto":
        resolve_device(device)


def _restore_grad_mode(enabled: bool, kind: type[BaseException] | None, *_: object) -> None:
    """Restore grad mode after an error: an interrupt may have cut `torch.no_grad` short."""
    if kind is not None:
        torch.set_grad_enabled(enabled)


def _outer_device() -> torch.device | None:
    """Return the default device that was set around the block, which stands in for `device=`."""
    device = torch.get_default_device()
    return None if device.type == "cpu" else resolve_device(device)


def _has_tensors(module: nn.Module) -> bool:
    return any(registered(walk(module)))


def _on_built(module: Any) -> None:
    current_block.context.on_built(module)
