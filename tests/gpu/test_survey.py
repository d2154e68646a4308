"""`python -m tests.gpu`, rehearsed on the simulator."""

import json
import os
import subprocess
import sys
import time

import pytest

from benchmarks import device
from tests.gpu import needs_simulator
from tests.gpu.survey import Survey, Unsuitable, suite

pytestmark = needs_simulator


def results_in(folder):
    return json.loads((folder / "results.json").read_text()), (folder / "results.md").read_text()


def _crash(job):
    os.abort()


def _other_weights(job):
    return device.meta_init(job)


def test_every_benchmark_runs_and_failures_do_not_stop_the_rest(tmp_path, monkeypatch):
    good = device.CASES
    crash = device.Case(device.START_UP, device.WHOLE, "crash", _crash)
    wrong = device.Case(device.START_UP, device.WHOLE, "wrong", _other_weights)
    monkeypatch.setattr(device, "CASES", [crash, *good, wrong])
    Survey(tmp_path, time.monotonic() + 600, gpus=1, layers=1).run(tests=False, again=False)
    results, page = results_in(tmp_path)
    assert list(results["failures"]) == ["start-up, one GPU: crash", "start-up, one GPU: wrong"]
    assert [row["method"] for row in results["benchmarks"]] == [c.name for c in (*good, wrong)]
    assert len(results["targets"]) == 8 and all(each["ratio"] > 0 for each in results["targets"])
    assert "| start-up | FSDP2 | meta init on the GPU |" in page and "simulated" in page
    assert "crash: rank 0 died" in page and "wrong: Other weights than" in page


def test_nothing_starts_after_the_deadline(tmp_path):
    Survey(tmp_path, time.monotonic()).run()
    results, _ = results_in(tmp_path)
    assert not results["benchmarks"] and not results["tests"]
    assert {"write the checkpoint", "the tests"} < set(results["failures"])


@pytest.mark.parametrize("options", [{"gpus": 3}, {"gpus": 0}, {"layers": 0}])
def test_impossible_options_are_refused_before_any_work(tmp_path, options):
    with pytest.raises(Unsuitable, match=f"--{next(iter(options))}"):
        Survey(tmp_path / "out", time.monotonic() + 600, **options)
    assert not (tmp_path / "out").exists()


OUTCOMES = """
import pathlib, time, pytest
run_on_gpus = int
def test_fails(): run_on_gpus("planted")
def test_passes(): run_on_gpus()
def test_on_the_host(): pass
@pytest.mark.cuda
def test_skips(): pytest.skip("no need")
@pytest.mark.cuda
def test_hangs():
    pathlib.Path(__file__).with_name("hanging").touch()
    time.sleep(600)
"""


def test_outcomes_survive_a_missing_library_and_a_hang(tmp_path, monkeypatch):
    def wait_for_the_hang(workers, deadline):
        while not (tmp_path / "hanging").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    files = [tmp_path / "test_missing.py", tmp_path / "test_outcomes.py"]
    files[0].write_text("import a_library_that_is_missing")
    files[1].write_text(OUTCOMES)
    monkeypatch.setattr(suite, "MAX_WORKERS", 1)
    monkeypatch.setattr(suite, "_wait", wait_for_the_hang)
    outcomes, failures = suite.run(time.monotonic() + 120, tmp_path / "log", files)
    assert [each["outcome"] for each in outcomes] == ["failed", "failed", "passed", "skipped"]
    causes = "\n".join(failures.values())
    assert all(cause in causes for cause in ("Time ran out", "is_missing", "planted"))
    assert "test_hangs" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_the_whole_command_on_two_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", "--output", tmp_path, "--minutes", "20"]
    subprocess.run(command, cwd=suite.ROOT, check=True)
    results, page = results_in(tmp_path)
    assert {len(row["runs"]) for row in results["benchmarks"]} == {2}
    assert "on 2 real ranks" in page and " passed" in page
