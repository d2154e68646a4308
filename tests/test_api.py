"""Pins what users may rely on. A line of api.txt may gain an optional argument, and never go.

After adding to the API: python -m tests.test_api > tests/api.txt
"""

import dataclasses
import inspect
import re
from pathlib import Path

from torch import nn

import paraminit
from paraminit.cli import commands as cli
from paraminit.integrations.mmengine import FastNormHook
from paraminit.recipe import schema

HERE = Path(__file__).parent
RESULTS = {"Report", "TensorReport", "Verification", "NormReport", "UpcastingReport", "BlockPolicy"}
RESULTS |= {"Plan", "Suggestion"}


def call(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for key in sorted(key for key in {*fields, *vars(cls)} if not key.startswith("_")):
        member, name = getattr(cls, key, None), f"{cls.__name__}.{key}"
        yield call(name, member) if inspect.isroutine(member) else name


def definition(thing):
    if not isinstance(thing, type):
        return [call(thing.__name__, thing)]
    own = [key for key in ("__new__", "__init__") if key in vars(thing)]
    return [
        f"class {thing.__name__}({', '.join(base.__name__ for base in thing.__bases__)})",
        *(call(f"{thing.__name__}.{key}", getattr(thing, key)) for key in own),
        *members(thing),
    ]


def config_keys():
    for name, section in schema.SECTIONS.items():
        yield from ((f"{name}.{key.name}", key.default) for key in dataclasses.fields(section))


def commands():
    for name, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        flags = (flag for action in parser._actions for flag in action.option_strings)
        yield name, sorted(set(flags) - {"-h", "--help"})


def surface():
    for name in paraminit.__all__:
        # Results are made by paraminit alone, so their constructors are not public.
        yield from (members if name in RESULTS else definition)(getattr(paraminit, name))
    yield from definition(FastNormHook)
    for path in sorted(Path(paraminit.__file__).parent.glob("integrations/*.py")):
        for name in re.findall(r"^class ([A-Z]\w+)", path.read_text(encoding="utf-8"), re.M):
            yield f"from paraminit.integrations.{path.stem} import {name}"
    with paraminit.InitContext():
        module = nn.Linear(1, 1)
    for name in ("parameters", "named_parameters"):
        yield from (call(f"module.{n}", getattr(module, n)) for n in (name, f"managed_{name}"))
    yield from (f"config {key} = {default!r}" for key, default in config_keys())
    yield from (f"paraminit {name} {' '.join(flags)}" for name, flags in commands())


def page(name):
    return (HERE.parent / "docs" / name).read_text(encoding="utf-8")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == (HERE / "api.txt").read_text(encoding="utf-8").splitlines()


def test_every_name_key_and_flag_is_in_the_manual():
    assert [name for name in paraminit.__all__ if f"`{name}" not in page("api.md")] == []
    assert [key for key, _ in config_keys() if f"`{key}`" not in page("config.md")] == []
    manual = "".join(map(page, ("api.md", "planning.md", "converting.md")))
    assert [flag for _, flags in commands() for flag in flags if flag not in manual] == []


if __name__ == "__main__":
    print("\n".join(surface()))
