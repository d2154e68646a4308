"""What `python -m tests.gpu` does: its steps, in the order of their worth."""

import importlib.metadata
import json
import platform
import shutil
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks import device
from tests.gpu import GPUS, RANKS, SIMULATED, run_on_gpus
from tests.gpu.survey import suite, tables

STEP_SECONDS = 90
# The tests keep this share of the time, however slow the benchmarks are.
TESTS_SHARE = 0.45
FILE_GIB = 20
_OUT_OF_TIME = "There was no time left for it."


class Unsuitable(Exception):
    pass


class Survey:
    def __init__(self, output, deadline, gpus=None, layers=None):
        count = RANKS if SIMULATED else GPUS
        if not count:
            raise Unsuitable(
                f"torch {torch.__version__} sees no GPU. To rehearse on simulated ones, use a "
                "CPU-only build of torch."
            )
        possible = [ranks for ranks in (1, 2, 4, 8) if ranks <= count]  # Llama has 8 key heads
        if gpus not in (None, *possible):
            raise Unsuitable(f"--gpus {gpus} is not one of {possible}.")
        if layers is not None and layers < 1:
            raise Unsuitable(f"--layers {layers} is not a positive number.")
        # Loading is measured from the page cache, and a slow disk would use up the time.
        self.scratch = next(filter(_has_room, ("/dev/shm", tempfile.gettempdir())), None)
        self.output, self.deadline, self.ranks = output, deadline, gpus or possible[-1]
        self.size = "tiny" if SIMULATED else "8B"
        self.layers = layers or (32 if self.scratch and not SIMULATED else 4)
        self.results = {
            "format": 1,
            "simulated": SIMULATED,
            "machine": {
                "python": platform.python_version(),
                "torch": torch.__version__,
                "transformers": importlib.metadata.version("transformers"),
            },
            "model": {"size": self.size, "layers": self.layers, "real_ranks": self.ranks},
            "rates": {},
            "benchmarks": [],
            "tests": [],
            "failures": {},
        }
        output.mkdir(parents=True, exist_ok=True)
        self._write()

    def run(self, tests=True, benchmarks=True, again=True):
        for machine in self._step("describe the machine", self.deadline, 1, device.describe):
            self.results["machine"] |= machine
        with tempfile.TemporaryDirectory(prefix="paraminit-", dir=self.scratch) as files:
            job = device.Job(self.size, self.layers, Path(files))
            kept = TESTS_SHARE * (self.deadline - time.monotonic()) if tests else 0
            if benchmarks:
                self._prepare(job, self.deadline - kept)
                self._measure(job, self.deadline - kept)
            if tests:
                self._test()
            if benchmarks and again:  # while there is time
                self._measure(job, self.deadline)
        self._write()

    def _prepare(self, job, deadline):
        self._step("write the checkpoint", deadline, 1, device.write_files, job)
        for rate in (device.copy_rate, device.draw_rate, device.read_rate):
            # One GPU alone has more of the host to itself than one of several.
            for ranks in sorted({1, self.ranks}):
                name = f"{rate.__name__} on {ranks}"
                if found := self._step(name, deadline, ranks, rate, job):
                    self.results["rates"].setdefault(str(ranks), {})[rate.__name__] = min(found)

    def _measure(self, job, deadline):
        rows = self.results["benchmarks"]
        for case in device.CASES:
            name = f"{case.task}, {case.layout}: {case.name}"
            row = next((row for row in rows if row["name"] == name), None)
            if row and deadline - time.monotonic() < 2 * row["step_seconds"]:
                continue
            if self.results["failures"].get(name, _OUT_OF_TIME) != _OUT_OF_TIME:
                continue
            began, ranks = time.monotonic(), 1 if case.layout == device.WHOLE else self.ranks
            if not (found := self._step(name, deadline, ranks, device.measure, case, job)):
                continue
            if row is None:
                row = {"name": name, "task": case.task, "layout": case.layout, "method": case.name}
                row |= {"real_ranks": ranks, "values": case.values, "runs": []}
                rows.append(row)
            row["step_seconds"] = time.monotonic() - began
            row["runs"].append(_worst_of(found))
            self._compare(row)

    def _compare(self, row):
        for other in self.results["benchmarks"] if row["values"] else ():
            is_alike = (other["layout"], other["values"]) == (row["layout"], row["values"])
            if is_alike and other["runs"][0]["digest"] != row["runs"][-1]["digest"]:
                self.results["failures"][row["name"]] = f"Other weights than {other['name']}."
                return

    def _test(self):
        if time.monotonic() >= self.deadline:
            self.results["failures"]["the tests"] = _OUT_OF_TIME
            return
        print("the tests", flush=True)
        try:
            outcomes, failures = suite.run(self.deadline, self.output / "tests.log")
        except Exception:
            outcomes, failures = [], {"the tests": traceback.format_exc()}
        self.results["tests"] = outcomes
        self.results["failures"] |= failures
        self._write()

    def _step(self, name, deadline, ranks, function, *args):
        """The ranks' results, or none if it failed."""
        self._write()
        failures, began = self.results["failures"], time.monotonic()
        if began >= deadline:
            failures[name] = _OUT_OF_TIME
            return []
        failures.pop(name, None)
        options = {"timeout": min(STEP_SECONDS, deadline - began), "strays": True}
        try:
            found = run_on_gpus(ranks, function, *args, backend=ranks > 1 and "nccl", **options)
        except Exception as error:
            found, failures[name] = [], str(error) or repr(error)
        print(
            f"{name}: {'done' if found else 'FAILED'}, {time.monotonic() - began:.1f} s", flush=True
        )
        return found

    def _write(self):
        self.results["targets"] = tables.targets(self.results)
        (self.output / "results.json").write_text(json.dumps(self.results, indent=1))
        (self.output / "results.md").write_text(tables.page(self.results), encoding="utf-8")


def _has_room(folder):
    return Path(folder).is_dir() and shutil.disk_usage(folder).free > FILE_GIB << 30


def _worst_of(ranks):
    worst = {key: max(rank[key] or 0 for rank in ranks) for key in ranks[0] if key != "digest"}
    return worst | {"digest": " ".join(rank["digest"] for rank in ranks)}
