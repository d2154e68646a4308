import math
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from paraminit._compat import torch_rng
from paraminit.rng import Draw, Position, fill, kernel_status, native, plan_draw, skip
from tests.rng.common import eager, needs_avx2, needs_compiler, planned, same_bits, seeded


@pytest.fixture(autouse=True)
def default_kernel(monkeypatch, first_use):
    monkeypatch.delenv("PARAMINIT_KERNEL", raising=False)


def assert_exact(kind, dtype=torch.float32):
    draw, out = planned(kind, 5003, dtype), torch.empty(4000, dtype=dtype)
    fill(draw, skip(seeded(), draw), 1003, out)
    assert same_bits(out, eager(draw, seeded())[1003:])


@pytest.mark.parametrize(
    "arguments",
    [
        ("normal", torch.float32, 15, (0.0, 1.0), True),
        ("normal", torch.float32, 64, (0.0, 1.0), False),
        ("normal", torch.complex64, 64, (0.0, 1.0), True),
        ("normal", torch.int64, 64, (0.0, 1.0), True),
        ("normal", torch.float8_e4m3fn, 64, (0.0, 1.0), True),
        ("normal", torch.float32, 64, (0.0, -1.0), True),
        ("normal", torch.float32, 64, (math.nan, 1.0), True),
        ("normal", torch.float32, 64, (0.0, math.inf), True),
        ("uniform", torch.float32, 64, (1.0, 0.0), True),
        ("uniform", torch.float16, 64, (-6e4, 6e4), True),
        ("random", torch.int8, 64, (0, 200), True),
        ("random", torch.int64, 64, (3, 3), True),
        ("random", torch.int64, 64, (0, None), True),
        ("random", torch.bfloat16, 64, (0, 1000), True),
        ("bernoulli", torch.float32, 64, (1.5,), True),
        ("exponential", torch.float32, 64, (0.0,), True),
        ("cauchy", torch.float32, 64, (0.0, 1.0), True),
    ],
)
def test_unusual_fills_are_left_to_torch(arguments):
    assert plan_draw(*arguments) is None


def test_a_torch_that_uses_the_stream_differently_gets_no_rule(monkeypatch):
    def seeds_another_engine(self, low, high, generator):
        seed = int(torch.randint(1000, (), generator=generator))
        return self.copy_(torch.rand(self.shape, generator=seeded(seed)))

    monkeypatch.setattr(torch.Tensor, "uniform_", seeds_another_engine)
    assert plan_draw("uniform", torch.float32, 64, (0.0, 1.0), True) is None
    assert ("uniform float32", "no rule") in kernel_status().checks
    with pytest.raises(RuntimeError, match="cannot skip or slice uniform_"):
        skip(seeded(), Draw("uniform", torch.float32, 64, (0.0, 1.0)))


@needs_avx2
def test_a_sampler_that_is_one_bit_off_gives_way_and_the_rest_stay_native(monkeypatch):
    stock = torch.Tensor.normal_

    def one_bit_off(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        if self.dtype == torch.float32:
            self.view(torch.int32).bitwise_xor_((self > 4).int())
        return self

    monkeypatch.setattr(torch.Tensor, "normal_", one_bit_off)
    assert_exact("normal")
    assert_exact("normal", torch.bfloat16)
    status = kernel_status()
    assert status.name == "native-jump"
    assert dict(status.checks) == {
        "normal float32": "torch",
        "normal bfloat16": "torch",
        "uniform float32": "native",
    }


@needs_avx2
def test_the_native_kernel_is_the_default():
    status = kernel_status()
    assert status.name == f"native-{torch.backends.cpu.get_cpu_capability().lower()}", status.reason
    assert dict(status.checks) == {"normal float32": "native", "uniform float32": "native"}


@needs_compiler
def test_a_native_jump_that_misses_is_not_used(monkeypatch):
    stock = native._declare

    def misses(library):
        move_window = stock(library).move_window
        library.move_window = lambda address, count: move_window(address, count + 1)
        return library

    monkeypatch.setattr(native, "_declare", misses)
    assert kernel_status().name == "torch"
    assert_exact("normal")


def test_the_environment_can_force_torchs_kernels(monkeypatch):
    monkeypatch.setenv("PARAMINIT_KERNEL", "torch")
    status = kernel_status()
    assert (status.name, status.reason) == ("torch", "PARAMINIT_KERNEL=torch")


def test_a_misspelt_kernel_is_an_error(monkeypatch):
    monkeypatch.setenv("PARAMINIT_KERNEL", "fast")
    with pytest.raises(ValueError, match="PARAMINIT_KERNEL is 'fast'"):
        kernel_status()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), torch.inference_mode, FakeTensorMode]
)
def test_first_use_ignores_the_callers_modes_and_default_generator(mode, dtype):
    state, generator, out = torch.get_rng_state(), seeded(), torch.empty(99, dtype=torch.float16)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with mode():
            draw = planned("normal", 99, dtype)
            fill(draw, skip(generator, draw), 0, out)
            kernel_status()
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(out, eager(draw, seeded()).half())
    assert torch.equal(torch.get_rng_state(), state)


def test_torchs_private_guards_still_hide_modes():
    class Refusing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    with FakeTensorMode(), Refusing(), torch_rng.without_modes():
        made = torch.ones(2)
    assert type(made) is torch.Tensor


def test_the_state_layout_is_the_one_assumed():
    state = seeded(5489).get_state()
    packed = Position.of(seeded(5489)).anchor
    assert state.numel() == torch_rng.STATE_BYTES
    assert int.from_bytes(packed[:4], "little") == 5489  # seeding puts the seed in word 0
    assert torch.equal(torch_rng.unpack(packed), state)
    assert torch_rng.words_used(Position.of(seeded(used=630)).anchor) == 6


@needs_avx2
def test_torchs_scalar_kernels_are_followed_and_change_the_fingerprint():
    script = (
        "from tests.rng.test_rules import *\n"
        "for dtype in (torch.float32, torch.bfloat16, torch.float16):\n"
        "    assert_exact('normal', dtype), assert_exact('uniform', dtype)\n"
        "status = kernel_status()\n"
        "print(status.name, dict(status.checks)['uniform float32'], status.fingerprint)"
    )
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    name, uniform, fingerprint = printed.split()
    assert (name, uniform) == ("native-jump", "native")
    assert fingerprint.split("-")[1] != kernel_status().fingerprint.split("-")[1]
