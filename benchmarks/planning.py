"""How close `plan` comes to real ranks, and what planning costs.

python -m benchmarks.planning [accuracy | gpus | cost]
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


def gpus() -> None:
    from tests.planner import on_gpus, zero_keys

    print("Planned over allocated bytes at the peak, on GPUs")
    for cases in (on_gpus.ENGINES, on_gpus.LAYOUTS):
        for name, ratio in on_gpus.planned_over_measured(list(cases)).items():
            print(f"{name:32}{ratio:.3f}", flush=True)
    for name in zero_keys.CASES:
        print(f"{name:32}{zero_keys.planned_over_measured(name):.3f}", flush=True)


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
    from transformers import DeepseekV3Config

    batch = "--batch 1 --seq 4096 --device cuda --dtype bf16"
    for name, flags in [
        ("70B", f"--world-size 8 --lora 16 {batch}"),
        ("70B", f"--world-size 8 --lora 16 {batch} --memory 80GB"),
        ("405B", f"--world-size 1024 {batch}"),
        ("DeepSeek-V3", f"--world-size 2048 --ep 64 --pp 4 {batch}"),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            config = llama_config(name) if name.endswith("B") else DeepseekV3Config()
            config.save_pretrained(folder)
            began = time.perf_counter()
            plan, peak = plan_in_new_process(folder, *flags.split(), "--json")
        print(
            f"{name} {flags}: {time.perf_counter() - began:.1f} s, {peak:.0f} MiB;",
            f"planned peak {plan['per_rank_bytes']['peak'] / 2**30:.0f} GiB",
            *(plan["suggestion"] or {}).get("changes", ()),
            flush=True,
        )


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "gpus": gpus, "cost": cost}
    for part in sys.argv[1:] or parts:
        parts[part]()
