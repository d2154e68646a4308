import multiprocessing
import subprocess

import pytest
import torch

from paraminit.rng import build, kernel_status, skip
from tests.rng.common import eager, needs_avx2, needs_compiler, planned, seeded
from tests.rng.test_rules import assert_exact


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, first_use):
    monkeypatch.delenv("PARAMINIT_KERNEL", raising=False)
    monkeypatch.setenv("PARAMINIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts the compiler's runs. It builds a tiny library, since only the caching is at stake."""
    sources, log, compiler = tmp_path / "sources", tmp_path / "log", tmp_path / "compiler"
    sources.mkdir()
    (sources / "kernel.cpp").write_text('extern "C" int answer() { return 42; }')
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nsleep 0.1\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setattr(build, "_SOURCES", sources)
    monkeypatch.setenv("CXX", str(compiler))
    return lambda: len(log.read_text())


def load_and_call():
    assert build.load_library().answer() == 42


def load_in_new_processes(count):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=load_and_call) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


@needs_compiler
def test_ranks_that_start_together_compile_once(compilations):
    load_in_new_processes(6)
    load_and_call()
    assert compilations() == 1


@needs_compiler
def test_a_truncated_cache_file_is_rebuilt(compilations, cache):
    load_in_new_processes(1)
    (library,) = cache.glob("*.so")
    library.write_bytes(library.read_bytes()[:2000])
    load_in_new_processes(2)
    assert compilations() == 2


@needs_compiler
def test_another_torch_cpu_or_source_gets_its_own_build(compilations, monkeypatch):
    load_and_call()
    monkeypatch.setattr(torch, "__version__", "9.0")
    load_and_call()
    monkeypatch.setattr(build, "_cpu_features", lambda: "flags: fpu")
    load_and_call()
    (build._SOURCES / "more.h").write_text("")
    load_and_call()
    assert compilations() == 4


@needs_compiler
def test_a_cache_folder_that_cannot_be_made_is_done_without(compilations, cache):
    cache.write_text("a file is in the way, which stops root too")
    load_and_call()


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "false failed")]
)
def test_torchs_kernels_take_over_without_a_working_compiler(compiler, reason, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert kernel_status().name == "torch"
    assert reason in kernel_status().reason
    assert_exact("normal")


def test_a_compiler_that_hangs_is_given_up_on(monkeypatch):
    def hangs(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(subprocess, "run", hangs)
    assert "did not finish" in kernel_status().reason


@needs_avx2
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-mno-avx -mno-pclmul -mno-vpclmulqdq", "native-jump"),
        ("-mno-avx512f", "native-avx2"),
        pytest.param("-mno-avx512f -mno-vpclmulqdq", "native-avx2", marks=pytest.mark.slow),
    ],
)
def test_builds_for_plainer_cpus_are_exact(flags, name, monkeypatch):
    monkeypatch.setenv("CXX", f"c++ {flags}")
    assert kernel_status().name == name
    draw, generator, oracle = planned("uniform", 3_000_001), seeded(), seeded()
    skip(generator, draw)
    eager(draw, oracle)
    assert torch.equal(generator.get_state(), oracle.get_state())
    assert_exact("normal")


@needs_compiler
@pytest.mark.parametrize("error", [TimeoutError, OSError, NotImplementedError])
def test_a_failing_lock_still_fills_the_cache(compilations, monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(build.FileLock, "acquire", fail)
    load_and_call()
    load_and_call()
    assert compilations() == 1
