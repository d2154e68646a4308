"""Imports point one way, and importing the package costs nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import paraminit

PACKAGE = Path(paraminit.__file__).parent
# Each may import only from those before it. The public names count as `recipe`.
LAYERS = """errors sizes collector rng tape weights modules engines init
    recompute precision recipe integrations"""
ORDER = {name: index for index, name in enumerate(LAYERS.split())}
OPTIONAL = {"transformers", "diffusers", "deepspeed", "peft", "safetensors", "huggingface_hub"}
OPTIONAL |= {"yaml", "matplotlib", "mmengine", "composer", "apex", "tomli_w"}
FILES = [path for path in PACKAGE.rglob("*.py") if not path.match("paraminit/__*__.py")]


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_a_folder_imports_only_from_those_before_it():
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {'.'.join(parts)}"
        for path in FILES
        for parts in imported(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        if parts[0] == "paraminit" and ORDER.get(parts[1], ORDER["recipe"]) > ORDER[layer_of(path)]
    ]
    assert wrong == []


def test_optional_libraries_are_imported_only_when_used():
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {parts[0]}"
        for path in FILES
        for parts in imported(ast.parse(path.read_text(encoding="utf-8")).body)
        if parts[0] in OPTIONAL and layer_of(path) != "integrations"
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import paraminit.recipe.cli", {"torch"}),
        ("from paraminit import *", {"torch._dynamo", "torch.distributed.fsdp", *OPTIONAL}),
    ],
)
def test_importing_loads_nothing_heavy(code, unwanted):
    command = [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert unwanted & set(loaded) == set()
