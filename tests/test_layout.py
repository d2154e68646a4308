"""Importing the package costs nothing. import-linter holds the layers."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import paraminit

PACKAGE = Path(paraminit.__file__).parent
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
        ("import paraminit.cli.commands", {"torch"}),
        ("from paraminit import *", {"torch._dynamo", "torch.distributed.fsdp", *OPTIONAL}),
    ],
)
def test_importing_loads_nothing_heavy(code, unwanted):
    command = [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert unwanted & set(loaded) == set()
