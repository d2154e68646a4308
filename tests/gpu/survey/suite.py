"""Run the tests that use a device, until a deadline, and collect their outcomes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
CORES_EACH, MAX_WORKERS = 2, 8
_USES_A_DEVICE = re.compile(r"run_on_gpus|mark\.cuda")


def device_files():
    """Only these are collected: the others may import libraries that a GPU machine lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [
        file
        for file in files
        if file.parent.name == "gpu" or _USES_A_DEVICE.search(file.read_text(encoding="utf-8"))
    ]


def run(deadline, log, files=None):
    """Returns each test's outcome, and what went wrong by name."""
    files = files or device_files()
    count = min(max(len(os.sched_getaffinity(0)) // CORES_EACH, 1), MAX_WORKERS)
    outcomes, failures = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        places = [Path(folder, str(number)) for number in range(count)]
        workers = [
            stack.enter_context(_pytest(files, f"{number}/{count}", place))
            for number, place in enumerate(places)
        ]
        _wait(workers, deadline)
        for number, worker in enumerate(workers):
            if worker.poll() is None:
                failures[f"tests, part {number + 1}"] = "Time ran out before all had run."
            elif worker.returncode not in (0, 1, 5):  # passed, failed, none chosen
                failures[f"tests, part {number + 1}"] = f"pytest ended with {worker.returncode}."
        stack.close()
        log.write_bytes(b"\n".join(place.with_suffix(".log").read_bytes() for place in places))
        for report in sorted(Path(folder).glob("*.json")):
            # Every worker reports the same files that could not be collected.
            *lines, _ = report.read_text(encoding="utf-8").split("\n")
            outcomes |= {each["name"]: each for each in map(json.loads, lines)}
    outcomes = list(outcomes.values())
    failures |= {each["name"]: each["message"] for each in outcomes if each["outcome"] == "failed"}
    if not failures and not any(each["outcome"] == "passed" for each in outcomes):
        failures["tests"] = "None ran. See tests.log."
    return outcomes, failures


@contextlib.contextmanager
def _pytest(files, share, place):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.gpu.share", f"--share={share}"]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider", f"--basetemp={place}"]
    command += ["--tb=short", f"--outcomes={place}.json", *map(str, files)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with open(place.with_suffix(".log"), "wb") as log:
        worker = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield worker
    finally:  # with any rank that hangs, and would hold on to a GPU
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def _wait(workers, deadline):
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(deadline - time.monotonic(), 0))
