"""Detect when each module's construction begins and ends.

During an `InitContext` block, the `__init__` of every `nn.Module` subclass is wrapped, also for
classes that are defined in the block. A module is built when the outermost wrapper on it returns.
An `__init__` can escape the wrapping, as when `@dataclass` adds it after the class is created. That
constructor is found on the stack when it calls a wrapped base class, and its module counts as built
once its frame is gone.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from paraminit import engines
from paraminit._compat import frames
from paraminit.base.patches import Patch, SharedPatches
from paraminit.managed.notes import note_built
from paraminit.tape.current import current_block


class ConstructorWatch:
    """Tracks the modules that one thread constructs inside an `InitContext` block.

    `under_way` has the ids of the modules whose constructors are running.
    """

    def __init__(self, on_built: Callable[[nn.Module], None]) -> None:
        self._on_built = on_built
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.under_way: set[int] = set()
        # Constructors that began before we could wrap them, such as a new dataclass's.
        self._unwrapped: list[tuple[nn.Module, frames.Frame]] = []

    @property
    def modules(self) -> list[nn.Module]:
        """The modules built or copied in the block that are still alive."""
        return list(self._seen.values())

    def note(self, module: nn.Module) -> None:
        self._seen[id(module)] = module

    def finish(self, module: nn.Module) -> None:
        """Note that the constructor of `module` has returned, and call `on_built` once for it."""
        self.under_way.discard(id(module))
        self._unwrapped = [entry for entry in self._unwrapped if entry[0] is not module]
        if id(module) not in self._seen:
            self.note(module)
            self._on_built(module)
            # `note_built` is only for modules that a checkpoint may be loaded into: a top-level
            # model, a module that its constructor builds, or a library's model at any depth.
            if len(self.under_way) < 2 or hasattr(type(module), "from_pretrained"):
                note_built(module)

    def finish_after(self, module: nn.Module, frame: frames.Frame) -> None:
        """Have `catch_up` finish `module` once its unwrapped constructor, `frame`, returns."""
        self.under_way.add(id(module))
        self._unwrapped.append((module, frame))

    def catch_up(self, everything: bool = False) -> None:
        """Finish the unwrapped constructors that have returned by now."""
        while self._unwrapped and (everything or not frames.is_running(self._unwrapped[-1][1])):
            self.finish(self._unwrapped[-1][0])


class InitMeta(type):
    """The metaclass that tells the active `InitContext` when a module's constructor has returned.

    A model class need not use it. Python cannot give an existing class a new metaclass, so for the
    length of a block, wrappers send each module class's `__init__` through `InitMeta._construct`.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        if (watch := _current()) and isinstance(module, nn.Module):
            watch.finish(module)
        return module

    @staticmethod
    def _construct(
        module: nn.Module, init: Callable[..., None], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Run one of the `__init__` methods of `module`. The outermost call finishes it."""
        watch = _current()
        if watch is None or id(module) in watch.under_way:
            return init(module, *args, **kwargs)
        watch.catch_up()
        if not _is_wrapper(type(module).__init__) and (frame := frames.constructor_of(module)):
            _constructors.extend(_wrap_constructor(type(module)))
            watch.finish_after(module, frame)
            return init(module, *args, **kwargs)
        watch.under_way.add(id(module))
        try:
            init(module, *args, **kwargs)
        finally:
            watch.under_way.discard(id(module))
        watch.catch_up()
        watch.finish(module)


@contextlib.contextmanager
def watching(on_built: Callable[[nn.Module], None]) -> Iterator[ConstructorWatch]:
    """Wrap all module constructors, and call `on_built` for each module this thread builds."""
    current_block.constructors = watch = ConstructorWatch(on_built)
    try:
        with _constructors:
            yield watch
            watch.catch_up(everything=True)
    finally:
        current_block.constructors = None


def _current() -> ConstructorWatch | None:
    return current_block.constructors


def _is_wrapper(function: Any) -> bool:
    return getattr(function, "__code__", None) is _WRAPPER_CODE


def _wrapper(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        InitMeta._construct(self, init, args, kwargs)

    return __init__


_WRAPPER_CODE = _wrapper(print).__code__


def _wrap_constructor(cls: type[nn.Module]) -> Iterator[Patch]:
    """Yield the patch for `cls.__init__`, unless it or a base module's wrapper covers `cls`."""
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    original = init = vars(owner)["__init__"]
    if _is_wrapper(init) or (owner is not cls and issubclass(owner, nn.Module)):
        return
    if owner is not cls:  # `__init__` is a mixin's, and other classes may use the mixin too

        def init(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)

    elif not isinstance(init, type(_wrapper)):  # a descriptor, such as partialmethod

        def init(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original.__get__(self, type(self))(*args, **kwargs)

    yield Patch(cls, "__init__", functools.update_wrapper(_wrapper(init), original))


def _wrap_loader(cls: type[nn.Module]) -> Iterator[Patch]:
    """Yield the patch for `cls.from_pretrained`, which notes its model as built when it returns.

    The end of the constructor is too early, since the model has not loaded its values by then.
    """
    if not isinstance(loader := vars(cls).get("from_pretrained"), classmethod):
        return

    @functools.wraps(loader.__func__)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        result = loader.__func__(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if _current() and isinstance(model, nn.Module):
            note_built(model)
            for module in model.modules():  # the loader has replaced their parameters
                for engine in engines.ENGINES:
                    engine.after_constructor(module)
        return result

    yield Patch(cls, "from_pretrained", classmethod(from_pretrained))


def _patches() -> Iterator[Patch]:
    """Yield the patches for all module classes, and the hooks that see new classes and copies."""

    def __init_subclass__(cls: type[nn.Module], **kwargs: Any) -> None:
        super(nn.Module, cls).__init_subclass__(**kwargs)
        if "__init__" in vars(cls):  # else @dataclass may be about to add one
            _constructors.extend(_wrap_constructor(cls))
        _constructors.extend(_wrap_loader(cls))

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        set_state(self, state)
        if watch := _current():
            watch.note(self)  # a copy runs no constructor, but belongs to the block

    set_state = nn.Module.__setstate__
    yield Patch(nn.Module, "__init_subclass__", classmethod(__init_subclass__))
    yield Patch(nn.Module, "__setstate__", __setstate__)
    classes, seen = [nn.Module], set()
    for cls in classes:
        yield from _wrap_constructor(cls)
        yield from _wrap_loader(cls)
        new = [sub for sub in type.__subclasses__(cls) if sub not in seen]
        seen.update(new)
        classes += new


_constructors = SharedPatches(_patches)
