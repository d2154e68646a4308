"""How close `plan` comes to real ranks, and what planning Llama-405B costs.

python -m benchmarks.planning [accuracy | cost]
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.models import llama_config


def accuracy() -> None:
    from tests.planner import measure
    from tests.ranks import run_ranks

    results = run_ranks(2, measure.planned_and_measured, measure.MAIN | measure.OTHERS)
    print("Planned over measured bytes, on 2 ranks")
    for name, (planned, measured) in measure.compare(results).items():
        ratios = (f"{part} {planned[part] / size:.4f}" for part, size in measured.items())
        print(f"{name:32}", *ratios, sep="  ")


def plan_in_new_process(*arguments: Any) -> tuple[dict[str, Any], float]:
    """The command's JSON, and its peak MiB. `ru_maxrss` would begin at this process's."""
    code = (
        "import sys; from paraminit.cli.commands import main; main(); "
        "print(open('/proc/self/status').read(), file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "plan", *arguments], capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout), int(re.findall(r"VmHWM:\s*(\d+)", done.stderr)[0]) / 1024


def cost() -> None:
    with tempfile.TemporaryDirectory() as folder:
        llama_config("405B").save_pretrained(folder)
        batch = ["--batch", "1", "--seq", "8192"]
        for flags in ([], batch, [*batch, "--memory", "141GB"]):
            began = time.perf_counter()
            plan, peak = plan_in_new_process(folder, "--world-size", "1024", *flags, "--json")
            print(
                f"{' '.join(flags) or 'no inputs':38} {time.perf_counter() - began:5.1f} s,",
                f"{peak:.0f} MiB; planned peak {plan['per_rank_bytes']['peak'] / 2**30:.0f} GiB",
                *(plan["suggestion"] or {}).get("changes", ()),
                flush=True,
            )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["accuracy", "cost"]:
        {"accuracy": accuracy, "cost": cost}[part]()
