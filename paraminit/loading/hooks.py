"""Run the code by which modules change what they load: `_load_from_state_dict` and load hooks.

torch's own `load_state_dict` is called on each outermost module that has such code. It gets the
checkpoint's tensors as placeholders. During that call the modules' tensors are replaced with
stand-ins, which are placeholders of their whole shapes. Afterwards each stand-in has a recording of
what the hooks and torch wrote to it. That recording becomes the source of the real tensor, so a
rank still reads only its own shard.

The hooks run on the real modules, because they are often bound methods of those. Their other
changes, such as to extra state, are undone at once, and redone when the load is applied.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_module, torch_ops
from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.loading.entries import Entry, Found
from paraminit.loading.matching import Match
from paraminit.loading.stand_ins import StandIns
from paraminit.modules.classes import own_class
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name, unwrap
from paraminit.modules.snapshot import snapshot
from paraminit.tape.provenance import sources_in
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error
from paraminit.weights.codes import read_box
from paraminit.weights.nesting import is_extra_state


class Hooks:
    """The load hooks of one model, for the checkpoints of one call, in their order.

    Attributes:
        excused: The names that got no values, and that a hook says are not missing.
        replaced: The names of the buffers that a hook replaced with others of another shape.
    """

    def __init__(self, model: nn.Module, entries: dict[str, Entry]) -> None:
        self.excused: set[str] = set()
        self.replaced: set[str] = set()
        self._entries = entries
        self._modules = {plain_name(name): module for name, module in walk(model, every_name=True)}
        self._hooked = {name for name, module in self._modules.items() if _has_hooks(module)}
        self._loaded: dict[str, Source] = {}
        self._extra_state: set[str] = set()
        self._requires_grad: dict[Entry, bool] = {}
        self._redo: Callable[[], None] | None = None

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Let `run` change the modules and the CPU generator, and undo that after the `with` block.

        The changed state is saved first, for `apply`.
        """
        undo = self._snapshot()
        try:
            yield
            self._redo = self._snapshot()
        finally:
            undo()

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Redo what the hooks did to the modules, and register the rollback with `undo`."""
        if self._redo:
            undo.callback(self._snapshot())
            self._redo()
        for entry, flag in self._requires_grad.items():
            tensor = entry.holdings[0].tensor
            undo.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_(flag)

    def missing_extra_state(self) -> list[str]:
        """Return the names of the extra state that modules expect and no checkpoint supplied."""
        names = (
            join(name, torch_module.EXTRA_STATE_KEY)
            for name, module in self._modules.items()
            if type(module).set_extra_state is not nn.Module.set_extra_state
        )
        return [name for name in names if name not in self._extra_state]

    def run(self, checkpoint: Checkpoint, matched: Match) -> Match:
        """Run the hooks inside the checkpoint's network, and return `matched` as they change it."""
        inside = {name for name in self._hooked if f"{name}.".startswith(matched.path)}
        roots = {n: m for n, m in self._modules.items() if n in inside and _is_outermost(n, inside)}
        if roots:
            matched = self._run(checkpoint, matched, roots)
        fitting = (pair for pair in matched.found.items() if pair[0].shape == pair[1].source.shape)
        self._loaded.update({entry.name: found.source for entry, found in fitting})
        return matched

    def _run(self, checkpoint: Checkpoint, matched: Match, roots: dict[str, nn.Module]) -> Match:
        """Call `load_state_dict` on `roots`, the outermost modules with hooks, using stand-ins."""
        prefixes = tuple(join(name, "") for name in roots)
        inputs = {entry.name: found for entry, found in matched.found.items()}
        for key in matched.unused:
            if key in matched.names:
                inputs.setdefault(matched.names[key], Found(checkpoint.tensors[key], [key]))
        inputs = {name: found for name, found in inputs.items() if name.startswith(prefixes)}
        state = {name: _value(name, found.source) for name, found in inputs.items()}
        saved_prefix = _saved_prefixes(matched)
        modules = {n: m for n, m in self._modules.items() if join(n, "").startswith(prefixes)}
        for name in modules:
            key = saved_prefix(name) + torch_module.EXTRA_STATE_KEY
            if key in checkpoint.extra_state:
                state[join(name, torch_module.EXTRA_STATE_KEY)] = checkpoint.extra_state[key]
        versions = _versions(checkpoint, roots, saved_prefix)

        # Run the hooks, and note which names they found missing or unexpected.
        stand_ins = StandIns(modules, self._entries, self._loaded)
        with stand_ins.installed():
            reported = _load(checkpoint, roots, state, versions)
        self.replaced |= stand_ins.replaced
        self._requires_grad |= stand_ins.requires_grad
        names = [name for name in self._entries if name.startswith(prefixes)]
        extra_state = [join(name, torch_module.EXTRA_STATE_KEY) for name in modules]
        missing, unexpected = reported or (
            {*(set(names) - stand_ins.sources.keys()), *(set(extra_state) - state.keys())},
            _never_read(inputs, stand_ins),
        )
        self.excused.update(set(names) - missing - stand_ins.sources.keys())
        self._extra_state.update(name for name in extra_state if name not in missing)

        # Under the roots, replace the match with what the stand-ins recorded.
        found = {e: item for e, item in matched.found.items() if not e.name.startswith(prefixes)}
        keys_of = {id(item.source): item.keys for item in inputs.values()}
        for name, source in stand_ins.sources.items():
            keys = [key for origin in sources_in(source) for key in keys_of.get(id(origin), ())]
            found[self._entries[name]] = Found(source, keys or [name])
        input_keys = {key for item in inputs.values() for key in item.keys}
        unused = [key for key in matched.unused if key not in input_keys]
        for name in unexpected:
            unused += inputs[name].keys if name in inputs else [name]
        return matched._replace(found=found, unused=unused)

    def _snapshot(self) -> Callable[[], None]:
        """Return a function that restores the present state of the modules and CPU generator."""
        if not self._hooked:
            return lambda: None
        with torch_ops.plain_torch():
            restore, generator = snapshot(self._modules.values()), torch.get_rng_state()

        def restore_all() -> None:
            restore()
            with torch_ops.plain_torch():
                torch.set_rng_state(generator)

        return restore_all


def _never_read(inputs: dict[str, Found], stand_ins: StandIns) -> list[str]:
    """Return the names of the `inputs` that nothing was loaded from."""
    read = {id(origin) for source in stand_ins.sources.values() for origin in sources_in(source)}
    unread = (name for name, found in inputs.items() if id(found.source) not in read)
    return [name for name in unread if name not in stand_ins.replaced and not is_extra_state(name)]


def _is_outermost(name: str, names: set[str]) -> bool:
    while name:
        if (name := name.rpartition(".")[0]) in names:
            return False
    return True


def _has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has loading code other than torch's and an engine's."""
    cls = own_class(module)
    names = (*torch_module.LOAD_METHODS, "load_state_dict")
    candidates = ((vars(module).get(name, getattr(cls, name)), name) for name in names)
    methods = (method for method, name in candidates if method is not getattr(nn.Module, name))
    hooks = (hook for table in torch_module.LOAD_HOOK_TABLES for hook in _table(module, table))
    return not all(map(engines.is_engine_hook, (*methods, *hooks)))


def _table(module: nn.Module, name: str) -> Any:
    return vars(module).get(name, {}).values()


def _value(name: str, source: Source) -> torch.Tensor:
    """Return the tensor that hooks get for `source`: a placeholder, except for extra state.

    Modules keep their extra state just as they get it, so that is read now.
    """
    if is_extra_state(name):
        with torch_ops.plain_torch():
            return read_box(source, whole(source.shape), source.dtype)
    return tape.from_source(source)


def _saved_prefixes(matched: Match) -> Callable[[str], str]:
    """Return a function from a module's name to the prefix of its keys in the checkpoint."""
    pairs = {found.keys[0]: entry.name for entry, found in matched.found.items()}
    prefixes: dict[str, str] = {}
    for key, name in (matched.names | pairs).items():
        in_model, in_file = name.split("."), key.split(".")
        while in_model and in_file and in_model.pop() == in_file.pop():
            prefixes.setdefault(".".join(in_model), "".join(f"{part}." for part in in_file))

    def prefix_of(name: str) -> str:
        if name in prefixes or not name:
            return prefixes.get(name, "")
        outer, _, last = name.rpartition(".")
        return f"{prefix_of(outer)}{last}."

    return functools.cache(prefix_of)


def _versions(
    checkpoint: Checkpoint, roots: dict[str, nn.Module], saved_prefix: Callable[[str], str]
) -> dict[str, Any]:
    """Return the `local_metadata` for each module's hooks, by the name that torch looks up."""
    saved = {plain_name(prefix): noted for prefix, noted in (checkpoint.versions or {}).items()}
    versions: dict[str, Any] = {}
    for root, outer in roots.items():
        for inner, module in walk(unwrap("", outer)[1], every_name=True):
            name = join(root, inner).rstrip(".")
            if checkpoint.versions is None:
                versions[name] = torch_module.version_of(module)
            else:
                versions[name] = dict(saved.get(saved_prefix(plain_name(name)), {}))
    return versions


def _load(
    checkpoint: Checkpoint,
    roots: dict[str, nn.Module],
    state: dict[str, Any],
    versions: dict[str, Any],
) -> tuple[set[str], list[str]] | None:
    """Call `load_state_dict`, and return the missing and the unexpected names.

    Return None if the model overrides that method and does not return them.
    """
    loader = roots[""] if "" in roots else torch_module.Loader(roots)
    parameters = inspect.signature(loader.load_state_dict).parameters.values()
    has_strict = any(
        param.name == "strict" or param.kind is param.VAR_KEYWORD for param in parameters
    )
    options = {"strict": False} if has_strict else {}
    try:
        result = loader.load_state_dict(torch_module.with_versions(state, versions), **options)
    except WeightsError:
        raise
    except Exception as error:
        owners = ", ".join(sorted({own_class(module).__name__ for module in roots.values()}))
        cause = f"the loading code of {owners} raised {type(error).__name__}: {error}"
        raise load_error(checkpoint.label, cause) from error
    if not (isinstance(result, tuple) and len(result) == 2):
        return None
    missing, unexpected = result
    return set(map(plain_name, missing)), list(dict.fromkeys(map(plain_name, unexpected)))
