"""`enable` and `disable`, which install and remove the wrappers in `wrappers.TABLE`.

`enable()` imports no library. It patches the modules that are imported already, and adds an import
hook that patches the others when the script imports them. If a required target has moved, all
patches are undone, and the script runs as it would without paraminit.
"""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator

from paraminit._compat.frames import script_depth
from paraminit._compat.targets import PatchPoint
from paraminit.base.patches import SharedPatches
from paraminit.integrations.trainers import (  # noqa: F401  # each adds its wrappers to the table
    accelerate,
    deepspeed,
    diffusers,
    imports,
    lightning,
    loaders,
    peft,
    pytorch,
    resuming,
    saving,
    transformers,
    unfinished,
)
from paraminit.integrations.trainers.wrappers import (
    IMPORTED_BY_NAME,
    OPTIONAL,
    TABLE,
    EnableState,
    Moved,
    changed_in_place,
    patch_for,
)
from paraminit.integrations.trainers.zero3 import emulation  # noqa: F401 (it adds wrappers too)

_patches = SharedPatches(tuple)
_undo = contextlib.ExitStack()


def enable() -> contextlib.AbstractContextManager[None]:
    """Make a training script load its models lazily, and fill each rank's part once it is sharded.

    Call it on every rank, before the model is loaded. `from_pretrained` and `from_config` then give
    lazy models, which get their values when a trainer takes them, or else at their first use.
    If an imported library is of a version that does not fit, this warns and changes nothing.

    It takes effect at once. Used in a `with` statement, it lasts for the block.
    """
    if EnableState.is_enabled:
        return contextlib.nullcontext()
    EnableState.is_enabled, EnableState.has_acted = True, False
    _undo.callback(setattr, EnableState, "is_enabled", False)
    _undo.enter_context(_patches)
    names = dict.fromkeys(name for target in TABLE for name in (target.library, target.module))
    sys.meta_path.insert(0, watcher := imports.AfterImport(names, _on_import))
    _undo.callback(sys.meta_path.remove, watcher)
    for name in names:
        if sys.modules.get(name) is not None:
            _on_import(name)
    return _until_the_end_of_the_block()


def disable() -> None:
    """Undo every patch of `enable`. A model that is still lazy fills itself when it is run."""
    _undo.close()


def survey() -> dict[str, str]:
    """Return the rows of `paraminit doctor` for the targets in the installed libraries.

    A row has the docstring of the target's wrapper, or says how the target has moved.
    """
    rows = {}
    for target, wrapper in TABLE.items():
        if importlib.util.find_spec(target.library) is not None:
            try:
                importlib.import_module(target.library)
                if not target.is_needed:
                    continue
                _check_module(target)
                importlib.import_module(target.module)
                patch_for(target)
                outcome = str(wrapper.__doc__)
            except (Moved, ImportError) as moved:
                outcome = f"{'Left as it is' if target in OPTIONAL else 'FAILED'}: {moved}"
            rows[f"{target.home} {target.name}"] = outcome
    return rows


@contextlib.contextmanager
def _until_the_end_of_the_block() -> Iterator[None]:
    try:
        yield
    finally:
        disable()


def _on_import(name: str) -> None:
    """Check or patch the targets in the module `name`. Turn paraminit off if one has moved."""
    if not EnableState.is_enabled:
        return
    try:
        for target in TABLE:
            if name in (target.library, target.module) and target.is_needed:
                with contextlib.suppress(Moved) if target in OPTIONAL else contextlib.nullcontext():
                    _apply(target, name)
    except Moved as moved:
        # With one patch missing, a lazy model might reach code that cannot handle it.
        disable()
        loaders.fill_all()
        library = sys.modules[name.partition(".")[0]]
        warnings.warn(
            f"paraminit is turned off, and the script runs as it would without it: in "
            f"{library.__name__} {getattr(library, '__version__', 'as installed')}, {moved}. "
            "Upgrade paraminit, or install a version that docs/trainers.md lists.",
            stacklevel=script_depth(),
        )


def _apply(target: PatchPoint, imported: str) -> None:
    """Act on the import of `imported`, which is the target's library or the target's module.

    For the library, only check that the module exists. For the module, patch `target`.
    """
    if target.library == imported:
        _check_module(target)
    elif target in IMPORTED_BY_NAME:
        _undo.enter_context(changed_in_place(target))
    else:
        _patches.extend([patch_for(target)])


def _check_module(target: PatchPoint) -> None:
    if not imports.exists(target.module):
        raise Moved(f"there is no module {target.module}")
