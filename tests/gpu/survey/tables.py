"""The results of `python -m tests.gpu` against their targets, and as a page for the docs."""

from collections import Counter

from benchmarks.device import LOADING, OURS, PLAYED_RANKS, TRANSFORMERS, WHOLE
from benchmarks.harness import MIB, table

SHARE_OF_LIMIT, TIMES_TRANSFORMERS = 0.8, 1.5


def targets(results):
    found = []
    for row in results["benchmarks"]:
        if row["method"] != OURS:
            continue
        case, run = f"{row['task']}, {row['layout']}", _best(row)
        rates = results["rates"].get(str(row["real_ranks"]), {})
        limits = ["copy_rate", "read_rate" if row["task"] == LOADING else "draw_rate"]
        if all(name in rates for name in limits):
            limit = min(rates[name] for name in limits)
            rate = run["shard_mib"] * MIB / run["materialize_seconds"] / 1e9
            what = f"{case}: `materialize` at {rate:.1f} GB/s, against {limit:.1f}"
            found.append(_target(what, rate / limit, SHARE_OF_LIMIT))
        peer = _beside(results, row, TRANSFORMERS)
        if peer and row["layout"] != WHOLE:
            what = f"{case}: speed against {TRANSFORMERS}"
            found.append(_target(what, peer["seconds"] / run["seconds"], TIMES_TRANSFORMERS))
    return found


def page(results):
    parts = [", ".join(f"{key} {value}" for key, value in results["machine"].items())]
    if results["simulated"]:
        parts.append("**A rehearsal on simulated GPUs: these times and rates mean nothing.**")
    if results["benchmarks"]:
        parts += [_setting(results["model"]), _benchmarks(results)]
    if results["rates"]:
        names = {"copy_rate": "Pinned copy", "draw_rate": "Drawing", "read_rate": "Reading"}
        rows = [
            [ranks, *(f"{rates[name]:.1f}" if name in rates else "" for name in names)]
            for ranks, rates in results["rates"].items()
        ]
        parts.append(table(["GB/s for each of so many ranks", *names.values()], rows))
    if found := results["targets"]:
        rows = [
            [t["what"], f"{t['ratio']:.2f}", t["target"], ("no", "yes")[t["met"]]] for t in found
        ]
        parts.append(table(["Target", "Ratio", "Wanted", "Met"], rows))
    if counts := Counter(test["outcome"] for test in results["tests"]):
        parts.append(f"Tests: {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}.")
    if failures := results["failures"]:
        lines = [f"- {name}: {_last_line(cause)}" for name, cause in failures.items()]
        parts.append("\n".join(["Failures, which results.json has in full:\n", *lines]))
    return "\n\n".join(parts) + "\n"


def _setting(model):
    ranks = model["real_ranks"]
    where = f"{ranks} real ranks" if ranks > 1 else f"the first of {PLAYED_RANKS} played ranks"
    return f"Llama-{model['size']} in bfloat16, {model['layers']} layers, sharded on {where}."


def _benchmarks(results):
    rows = []
    for row in sorted(
        results["benchmarks"], key=lambda row: (row["task"] == LOADING, row["layout"])
    ):
        run, own = _best(row), _beside(results, row, OURS)
        is_ours = row["method"] == OURS
        ratio = f"{run['seconds'] / own['seconds']:.2f}×" if own and not is_ours else ""
        sizes = [f"{run[key]:,.0f}" for key in ("shard_mib", "gpu_peak_mib", "host_peak_mib")]
        method = f"**{OURS}**" if is_ours else row["method"]
        rows.append([row["task"], row["layout"], method, f"{run['seconds']:.2f}", ratio, *sizes])
    header = ["Task", "Layout", "Method", "Seconds", "Against paraminit", "Shard MiB"]
    return table([*header, "GPU peak MiB", "Host peak MiB"], rows)


def _target(what, ratio, target):
    return {"what": what, "ratio": ratio, "target": target, "met": ratio >= target}


def _best(row):
    return min(row["runs"], key=lambda run: run["seconds"])


def _beside(results, row, method):
    wanted = row["task"], row["layout"], method
    rows = (r for r in results["benchmarks"] if (r["task"], r["layout"], r["method"]) == wanted)
    return next(map(_best, rows), None)


def _last_line(cause):
    return (cause.strip().splitlines() or [""])[-1].removeprefix("E ").strip()[:200]
