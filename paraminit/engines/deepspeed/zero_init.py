"""Keep `deepspeed.zero.Init` out of an `InitContext` block.

Once a ZeRO-3 `TrainingArguments` or `DeepSpeedPlugin` exists, transformers enters `zero.Init` by
itself, skips the constructors' draws and initializes on rank 0. The block hides that setting from
its own thread, so transformers builds plainly. Any other way into `zero.Init` is refused.

Neither library is imported here, since a library that the program has not loaded can do no harm.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from paraminit import tape
from paraminit._compat.zero import INIT_DEPTH, INIT_HOME, SETTING, SETTING_HOME
from paraminit.base.patches import Patch, SharedPatches


@contextlib.contextmanager
def kept_out() -> Iterator[None]:
    """Hide transformers' ZeRO-3 setting and refuse `zero.Init`, while this thread records."""
    with _patches:
        # The setting may have been made since another thread applied the shared patches.
        _patches.extend(_hidden_setting())
        check()
        yield


def check() -> None:
    """Raise for the two cases that `kept_out` cannot prevent.

    `zero.Init` may have been entered before the `InitContext` block, or transformers may have been
    set up for ZeRO-3 inside it.
    """
    if getattr(sys.modules.get(INIT_HOME), INIT_DEPTH, 0):
        raise _conflict()
    if _transformers_wants_zero3():
        raise RuntimeError(
            "transformers was set up for ZeRO-3 inside InitContext, so it would initialise the "
            "model in another way than a plain build. Create TrainingArguments, the Accelerator "
            "or HfDeepSpeedConfig before the block."
        )


def _conflict() -> RuntimeError:
    return RuntimeError(
        "deepspeed.zero.Init and InitContext cannot be nested: zero.Init would give other weights "
        "than a plain build. Use InitContext(deepspeed=config) in its place. If transformers "
        "entered zero.Init, create TrainingArguments first, and then put the block around the "
        "whole from_config or from_pretrained call."
    )


def _transformers_wants_zero3() -> bool:
    ask = getattr(sys.modules.get(SETTING_HOME), "is_deepspeed_zero3_enabled", None)
    return ask is not None and ask()


class _Blind:
    """A stand-in for transformers' weak reference to its config. Recording threads see None."""

    def __init__(self, reference: Callable[[], Any]) -> None:
        self.reference = reference

    def __call__(self) -> Any:
        return None if tape.is_recording() else self.reference()


def _hidden_setting() -> Iterator[Patch]:
    """Yield a patch that puts a `_Blind` in place of transformers' reference, if there is one."""
    module = sys.modules.get(SETTING_HOME)
    reference = getattr(module, SETTING, None)
    if module is not None and reference is not None and not isinstance(reference, _Blind):
        yield Patch(module, SETTING, _Blind(reference))


def _refusals() -> Iterator[Patch]:
    """Yield patches that make `zero.Init` raise during a recording.

    It must raise before it patches torch. On exit it would restore paraminit's patched
    constructors, which would then stay for good.
    """
    init = getattr(sys.modules.get(INIT_HOME), "Init", None)
    if init is None:
        return
    construct, enter = init.__init__, init.__enter__

    # transformers does not unwind its other contexts if `__enter__` raises, so raise in `__init__`
    # where possible.
    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("enabled", True) and tape.is_recording():
            raise _conflict()
        construct(self, *args, **kwargs)

    def __enter__(self: Any) -> Any:
        if self.enabled and tape.is_recording():
            raise _conflict()
        return enter(self)

    yield Patch(init, "__init__", __init__)
    yield Patch(init, "__enter__", __enter__)


_patches = SharedPatches(_refusals)
