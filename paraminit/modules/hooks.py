"""Named, removable hooks around a module's forward, built on torch's own."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

_ENTRIES = "_paraminit_hooks"


class ModelHook:
    """Code that runs around a module's forward. Override the steps that you need.

    Each step is handed the module. Do not store it: the module owns the hook, and a reference
    back would keep a dropped model in memory until the garbage collector runs.
    """

    def initialize(self, module: nn.Module) -> None:
        """Run once, on registration. If this raises, the hook is not registered."""

    def pre_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Run before forward. Return new `(args, kwargs)`, or `None` to keep them."""
        return None

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        """Run after a forward that succeeded. Return a new output, or `None` to keep it."""
        return None

    def cleanup(self, module: nn.Module) -> None:
        """Run after every call, even a call that raised before `pre_forward` ran."""

    def reset(self, module: nn.Module) -> None:
        """Forget any state gathered over earlier calls."""

    def remove(self, module: nn.Module) -> None:
        """Undo `initialize`. If this raises, the hook stays registered."""

    def _call_post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.post_forward(module, output)

    def _call_cleanup(self, module: nn.Module, args: Any, output: Any) -> None:
        self.cleanup(module)


class _Entry(NamedTuple):
    """A registered hook, with the handles of the torch hooks that call it."""

    hook: ModelHook
    handles: list[RemovableHandle]


class HookRegistry(Mapping[str, ModelHook]):
    """A module's hooks by name, in the order of registration.

    Hooks nest like `with` blocks: the first registered is the first before forward and the last
    after it. The registry is only a view. The hooks live on the module, and are copied and pickled
    with it.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"HookRegistry takes an nn.Module, not {type(module).__name__}.")
        self._module = module

    @property
    def _entries(self) -> dict[str, _Entry]:
        return vars(self._module).get(_ENTRIES, {})

    def __getitem__(self, name: str) -> ModelHook:
        return self._entries[name].hook

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        hooks = ", ".join(f"{name!r}: {type(hook).__name__}" for name, hook in self.items())
        return f"HookRegistry({type(self._module).__name__}, {{{hooks}}})"

    def register(self, name: str, hook: ModelHook) -> None:
        """Add `hook` under `name`, nested inside the hooks that are already registered."""
        if not isinstance(name, str) or not isinstance(hook, ModelHook):
            raise TypeError(f"register takes a name and a ModelHook, not {name!r} and {hook!r}.")
        if name in self:
            raise ValueError(
                f"{type(self._module).__name__} already has a hook named {name!r}. "
                "Remove it first, or choose another name."
            )
        hook.initialize(self._module)
        entry = _Entry(hook, _attach(hook, self._module))
        vars(self._module).setdefault(_ENTRIES, {})[name] = entry

    def remove(self, name: str, *, recurse: bool = False) -> None:
        """Remove the hook called `name`; with `recurse`, from each submodule that has one too."""
        holders = [registry for registry in self._registries(recurse) if name in registry]
        if not holders:
            raise KeyError(f"{type(self._module).__name__} has no hook named {name!r}.")
        for registry in holders:
            registry._remove(name)

    def reset(self, *, recurse: bool = True) -> None:
        """Make every hook forget its state. With `recurse`, reset the submodules' hooks too."""
        for registry in self._registries(recurse):
            for hook in registry.values():
                hook.reset(registry._module)

    def _registries(self, recurse: bool) -> list["HookRegistry"]:
        return [HookRegistry(module) for module in self._module.modules()] if recurse else [self]

    def _remove(self, name: str) -> None:
        self[name].remove(self._module)
        for handle in self._entries.pop(name).handles:
            handle.remove()
        if not self._entries:
            del vars(self._module)[_ENTRIES]


def _attach(hook: ModelHook, module: nn.Module) -> list[RemovableHandle]:
    """Register the steps that `hook` overrides as torch hooks. The others would only cost time."""

    def overrides(step: str) -> bool:
        return getattr(getattr(hook, step), "__func__", None) is not getattr(ModelHook, step)

    handles = []
    if overrides("pre_forward"):
        handles.append(module.register_forward_pre_hook(hook.pre_forward, with_kwargs=True))
    # Prepending nests the hook inside earlier ones, and inside FSDP's gather and release.
    if overrides("cleanup"):
        handles.append(
            module.register_forward_hook(hook._call_cleanup, prepend=True, always_call=True)
        )
    if overrides("post_forward"):
        handles.append(module.register_forward_hook(hook._call_post_forward, prepend=True))
    return handles
