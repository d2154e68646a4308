"""`paraminit doctor`: the facts for a bug report, and checks that lazy builds are exact here."""

import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import rng
from paraminit.context.verify import verify
from paraminit.integrations.trainers.switch import survey

_PACKAGES = (
    *("paraminit", "numpy", "deepspeed", "transformers", "diffusers", "peft", "safetensors"),
    *("accelerate", "trl", "lightning"),
)
_SETTINGS = ("CXX", "OMP_NUM_THREADS", "ATEN_CPU_CAPABILITY", "CUDA_VISIBLE_DEVICES")
Rows = dict[str, str]


class Diagnosis(NamedTuple):
    """The rows of the report by section, and whether no row says "FAILED"."""

    sections: dict[str, Rows]
    ok: bool

    def __str__(self) -> str:
        width = max(len(key) for rows in self.sections.values() for key in rows)
        return "\n\n".join(
            "\n".join([title, *(f"  {key:{width}}  {value}" for key, value in rows.items())])
            for title, rows in self.sections.items()
        )


def diagnose() -> Diagnosis:
    """Collect the report. A part that raises becomes a "FAILED" row, and the others still run."""
    parts = {
        "Versions": _versions,
        "Devices": _devices,
        "Environment": _environment,
        "Self-checks": _self_checks,
        # The kernel comes after the self-checks, so that it can list the rules that they used.
        "Fill kernel": _kernel,
        "What enable() patches": survey,
    }
    sections = {title: _attempt(part) for title, part in parts.items()}
    values = [value for rows in sections.values() for value in rows.values()]
    ok = not any(value.startswith("FAILED") for value in values)
    return Diagnosis({title: rows for title, rows in sections.items() if rows}, ok)


def _attempt(part: Callable[[], Rows], key: str = "error") -> Rows:
    try:
        return part()
    except Exception as error:
        return {key: f"FAILED: {type(error).__name__}: {error}"}


def _versions() -> Rows:
    rows = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "torch": torch.__version__,
    }
    for package in _PACKAGES:
        try:
            rows[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            rows[package] = "not installed"
    return rows


def _devices() -> Rows:
    capability = torch.backends.cpu.get_cpu_capability()
    rows = {
        "cpu": f"{os.cpu_count()} cores, {capability}, torch threads: {torch.get_num_threads()}"
    }
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        rows["accelerator"] = "none"
    else:
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", None)
        for index in range(torch.accelerator.device_count()):
            rows[f"{accelerator.type}:{index}"] = name_of(index) if name_of else "available"
    backends = ("gloo", "nccl", "xccl", "mpi") if dist.is_available() else ()
    rows["collectives"] = ", ".join(filter(dist.is_backend_available, backends)) or "none"
    return rows


def _environment() -> Rows:
    return {
        k: v for k, v in sorted(os.environ.items()) if k.startswith("PARAMINIT_") or k in _SETTINGS
    }


def _kernel() -> Rows:
    status = rng.kernel_status()
    rows = {"in use": status.name, "why": status.reason, "fingerprint": status.fingerprint}
    return rows | dict(status.checks)


def _self_checks() -> Rows:
    checks = {"lazy build equals plain": _check_build, "slice equals whole fill": _check_slice}
    rows: Rows = {}
    for name, check in checks.items():
        rows |= _attempt(lambda: {name: _outcome(check())}, name)  # noqa: B023
    return rows


def _outcome(problem: str | None) -> str:
    return "ok" if problem is None else f"FAILED: {problem}"


def _check_build() -> str | None:
    """Return how a small model's lazy build differs from its plain build, or None."""

    def build() -> nn.Module:
        half = nn.Linear(65, 67, dtype=torch.bfloat16)
        return nn.Sequential(nn.Embedding(1001, 64), nn.TransformerEncoderLayer(64, 4, 130), half)

    return verify(build).difference


def _check_slice() -> str | None:
    """Return how the last rows of a large lazy fill differ from the plain ones, or None.

    Reaching those rows tests the generator's jump ahead.
    """

    def rows() -> torch.Tensor:
        return torch.empty(4099, 1031, device="cpu").normal_(0, 0.02)[-3:].clone()

    return verify(lambda: nn.ParameterList([rows()])).difference
