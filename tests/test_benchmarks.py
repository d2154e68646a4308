"""The benchmarks are run by hand, so a rename could break one unnoticed."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_benchmark_imports():
    names = {path.stem for path in ROOT.glob("benchmarks/*.py")}
    names.remove("published")  # It needs torchtitan, which has an environment of its own.
    # Some benchmarks set up simulated GPUs on import, so they get a process of their own.
    code = "\n".join(f"import benchmarks.{name}" for name in sorted(names))
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
