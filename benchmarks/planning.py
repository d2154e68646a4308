"""How close `plan` comes to real ranks, and what planning Llama-405B costs.

python -m benchmarks.planning [accuracy | cost]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

from benchmarks.models import llama_config


def accuracy() -> None:
    from tests.ranks import run_ranks
    from tests.recipe.planning import measure

    results = run_ranks(2, measure.planned_and_measured, measure.MAIN | measure.OTHERS)
    print("Planned over measured bytes, on 2 ranks")
    for name, (planned, measured) in measure.compare(results).items():
        ratios = (f"{part} {planned[part] / size:.4f}" for part, size in measured.items())
        print(f"{name:32}", *ratios, sep="  ")


def cost() -> None:
    with tempfile.TemporaryDirectory() as folder:
        llama_config("405B").save_pretrained(folder)
        command = [sys.executable, "-m", "paraminit", "plan", folder, "--world-size", "1024"]
        batch = ["--batch", "1", "--seq", "8192"]
        for flags in ([], batch, [*batch, "--memory", "141GB"]):
            start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
            output = subprocess.run([*command, *flags, "--json"], stdout=subprocess.PIPE).stdout
            seconds, used = (
                time.perf_counter() - start,
                resource.getrusage(resource.RUSAGE_CHILDREN),
            )
            plan = json.loads(output)
            print(
                f"{' '.join(flags) or 'no inputs':38} {seconds:5.1f} s",
                f"({used.ru_utime + used.ru_stime - before.ru_utime - before.ru_stime:.1f} of CPU)",
                f"at most {used.ru_maxrss / 1024:.0f} MiB;",
                f"planned peak {plan['per_rank_bytes']['peak'] / 2**30:.0f} GiB",
                *(plan["suggestion"] or {}).get("changes", ()),
                flush=True,
            )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["accuracy", "cost"]:
        {"accuracy": accuracy, "cost": cost}[part]()
