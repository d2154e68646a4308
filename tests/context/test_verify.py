import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from paraminit import is_lazy, verify
from paraminit.cli.commands import main
from tests.oracle import llama, module


def differing(change):
    """A constructor that can tell that it runs lazily, and then does something else."""

    @module
    def build(self):
        self.a, self.b = nn.Linear(4, 5), nn.Linear(4, 5)
        self.b.weight.data.copy_(self.a.weight.data)
        self.zero = torch.zeros(2)
        if is_lazy(self.a):
            change(self)

    return build


wrong_value = differing(lambda self: self.b.bias.data[3].add_(1e-6))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (wrong_value, "b.bias differs in 1 of 5 values: element 3"),
        (differing(lambda self: self.zero.neg_()), "zero differs in 2 of 2"),
        (
            differing(lambda self: setattr(self.b, "weight", self.a.weight)),
            "a.weight shares memory",
        ),
        (differing(lambda self: self.b.requires_grad_(False)), "b.weight has requires_grad False"),
        (differing(lambda self: self.b.double()), "b.weight has dtype torch.float64"),
        (
            differing(lambda self: setattr(self, "c", nn.PReLU())),
            "c.weight exists only in the lazy",
        ),
        (differing(lambda self: torch.rand(1)), "generator is left in another state"),
        (differing(lambda self: setattr(self.a.bias, "data", torch.empty(5))), "a.bias differs"),
    ],
)
def test_the_first_difference_is_named(build, message):
    outcome = verify(build)
    assert not outcome and not outcome.ok
    assert message in str(outcome)


def test_memory_that_no_build_writes_is_no_difference():
    @module
    def partly(self):
        self.weight = nn.Parameter(torch.empty(50, 50))
        self.weight.data[0] = 1

    assert verify(partly).ok


def test_a_build_that_ignores_the_seed_is_called_so():
    unseeded = random.SystemRandom().random
    outcome = verify(lambda: nn.PReLU(init=unseeded()))
    assert "Two plain builds differ too" in outcome.difference


def test_all_generators_are_seeded_and_put_back():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert verify(lambda: nn.PReLU(init=random.random() + np.random.rand())).ok
    assert states() == before


def test_a_model_is_not_a_build():
    with pytest.raises(TypeError, match="lambda"):
        verify(llama())


@pytest.mark.parametrize(
    ("spec", "status", "text"),
    [
        ("tests.oracle:llama", 0, "equals a plain one: 22 tensors"),
        ("tests.context.test_verify:wrong_value", 1, "b.bias differs"),
        ("tests.oracle", 2, "package.module:function"),
        ("tests.oracle:lama", 2, "no attribute 'lama'"),
        ("builtins:dict", 2, "not an nn.Module"),
    ],
)
def test_the_command_exits_by_its_outcome(capsys, spec, status, text):
    assert main(["verify", spec]) == status
    assert text in "".join(capsys.readouterr())


def test_libraries_may_first_be_imported_inside_the_block(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch, paraminit\n"
        "with paraminit.InitContext():\n"
        "    import torch._dynamo\n"
        "    torch.nn.Linear(2, 2)\n"
        "def build(): return torch.nn.LSTM(3, 3)\n"
    )
    command = [sys.executable, "-m", "paraminit", "verify", "net:build", "--report"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "net.py:5" in result.stdout
