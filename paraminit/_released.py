"""Keep the pickles of earlier releases loading, although their classes have moved.

A pickle names a class by its module's path. `install` puts a stand-in module into `sys.modules` for
each old path, and the stand-in forwards to today's module.

Pickles also name classes in `recipe.config`, `recipe.sections`, `recompute.forward`,
`recompute.policy` and `modules.hooks`, which must keep their names. tests/test_released.py checks
that.
"""

import importlib
import sys
import types

# Each old module, with today's module and the names that pickles ask of it.
_MOVED = {
    "build.meta": ("context.constructors", "InitMeta"),
    "build.verify": ("context.verify", "Verification"),
    "init.laziness": ("managed.laziness", "_refuse_to_run"),
    "init.patch": ("managed.record", "Record"),
    "init.report": ("fill.report", "Report TensorReport"),
    "init.verify": ("context.verify", "Verification"),
    "precision.norms.apply": ("norms.apply", "NormReport"),
    "precision.norms.layers": (
        "norms.layers",
        "Fast FastGroupNorm FastLayerNorm FastRMSNorm LPGroupNorm LPLayerNorm LPRMSNorm RMSFormula",
    ),
    "precision.norms.reclass": ("norms.reclass", "_new"),
    "precision.upcasting.channels": ("upcasting.channels", "Channels"),
    "precision.upcasting.hook": ("upcasting.hook", "LayerwiseUpcastingHook"),
    "precision.upcasting.layer": ("upcasting.layer", "_new_stored"),
    "precision.upcasting.report": ("upcasting.report", "UpcastingReport"),
    "precision.upcasting.stored": ("upcasting.stored", "Format StoredWeight"),
    "recipe.planning.layout": ("planner.inventory", "Layout Weight"),
    "recipe.planning.plan": ("planner.plan", "_peak_at"),
    "recipe.planning.planner": ("planner.estimator", "Planner Step"),
    "recipe.planning.result": ("planner.result", "Plan Suggestion"),
    "recipe.planning.timeline": ("planner.timeline", "Event Kind Timeline"),
}
# Today's name of each class or function that was renamed as well as moved.
_RENAMED = {
    "init.laziness._refuse_to_run": "refuse_to_run",
    "recipe.planning.layout.Layout": "Inventory",
    "recipe.planning.planner.Planner": "Estimator",
}
# Python imports a module's parents first. `recipe` still exists, and must not be hidden.
_PARENTS = (
    "build",
    "init",
    "precision",
    "precision.norms",
    "precision.upcasting",
    "recipe.planning",
)


class _OldModule(types.ModuleType):
    """A stand-in for an old module. It imports today's module when a name is looked up."""

    def __getattr__(self, name: str) -> object:
        old = self.__name__.removeprefix("paraminit.")
        home, names = _MOVED.get(old, ("", ""))
        if name not in names.split():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"paraminit.{home}")
        return getattr(module, _RENAMED.get(f"{old}.{name}", name))


def install() -> None:
    """Register a stand-in for each old module path. This imports nothing."""
    for old in (*_PARENTS, *_MOVED):
        sys.modules.setdefault(f"paraminit.{old}", _OldModule(f"paraminit.{old}"))
