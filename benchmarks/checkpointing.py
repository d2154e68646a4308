"""Activation memory against step time: no checkpointing, all blocks, "first-n" and a budget.

python -m benchmarks.checkpointing [--plot FILE] [--rounds N]
python -m benchmarks.checkpointing --lazy-70b
python -m benchmarks.checkpointing --state
"""

import argparse
import resource
import time
import timeit
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig, LlamaForCausalLM

from paraminit import InitContext, apply_block_checkpointing
from paraminit.base.sizes import format_size
from paraminit.recompute.policy import BlockPolicy
from paraminit.recompute.state import Snapshot

LAYERS = 8
SHARES = (0.15, 0.3, 0.45, 0.6, 0.8)


@dataclass
class Point:
    series: str
    label: str
    policy: BlockPolicy
    measured: int
    seconds: list[float] = field(default_factory=list)


def batch_of(rows: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(512, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def allocated_by_forward(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        output = model(**batch)
    del output
    return sum(event.self_cpu_memory_usage for event in profiler.events())


def choose_points(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> list[Point]:
    def point(series: str, label: str, **options: object) -> Point:
        policy = apply_block_checkpointing(model, example_inputs=batch, **options)
        return Point(series, label, policy, allocated_by_forward(model, batch))

    first = [point("first-n", f"first-{n}", target=n) for n in range(LAYERS + 1)]
    points = [point("none", "none", target="none"), point("all", "all", target="all")]
    for share in SHARES:
        budget = int(share * first[0].measured)
        points.append(next(p for p in first if p.measured <= budget))
        points.append(point("budget", f"budget {format_size(budget)}", budget=budget))
        assert points[-1].measured <= budget
        assert points[-1].policy.recomputed_flops <= points[-2].policy.recomputed_flops
    return points


def compare(rounds: int) -> list[Point]:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=LAYERS, vocab_size=512, use_cache=False, **sizes)
    model, batch = LlamaForCausalLM(config), batch_of(4, 256)
    points = choose_points(model, batch)
    # CPU time of the one thread. Taking turns spreads any drift in speed over all the policies.
    for point in points * rounds:
        apply_block_checkpointing(model, point.policy)
        start = time.process_time()
        model(**batch).loss.backward()
        point.seconds.append(time.process_time() - start)
    print(f"{'policy':17}{'full':>5}{'selective':>10}{'predicted':>11}{'measured':>11}", end="")
    print(f"{'GFLOPs again':>14}{'step / none':>13}")
    for point in points:
        policy, modes = point.policy, list(point.policy.modes.values())
        print(
            f"{point.label:17}{modes.count('full'):5}{modes.count('selective'):10}"
            f"{format_size(policy.activation_bytes):>11}{format_size(point.measured):>11}"
            f"{policy.recomputed_flops / 1e9:14.1f}"
            f"{min(point.seconds) / min(points[0].seconds):13.2f}"
        )
    return points


def plot(points: list[Point], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = {"none": "ks", "all": "k^", "first-n": "o--", "budget": "o-"}
    for series, style in styles.items():
        own = [point for point in points if point.series == series]
        ratios = [min(point.seconds) / min(points[0].seconds) for point in own]
        axes.plot([point.measured / 2**20 for point in own], ratios, style, label=series)
    axes.set(xlabel="activation memory (MiB)", ylabel="step time / no checkpointing", xlim=0)
    axes.legend()
    figure.savefig(path, dpi=110)


def fit_70b() -> None:
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=80, use_cache=False, **sizes, **heads)
    with InitContext(lazy=True, dtype=torch.bfloat16):
        model = LlamaForCausalLM(config)
    start = time.process_time()
    policy = apply_block_checkpointing(model, budget="60GiB", example_inputs=batch_of(1, 8192))
    seconds = time.process_time() - start
    memory = format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    print({mode: len(names) for mode, names in policy.target.items()})
    print(str(policy).splitlines()[-1])
    print(f"chosen in {seconds:.1f} CPU seconds, by a process of {memory}")


def state_cost() -> None:
    """What keeping and restoring a block's state adds to its checkpointed step, in CPU time."""
    from peft import LoraConfig, get_peft_model

    def seconds(work, count):
        return min(timeit.repeat(work, timer=time.process_time, number=count, repeat=5)) / count

    def keep_and_restore():
        snapshot = Snapshot(block, [], set())
        with snapshot.watching():
            pass
        snapshot.settle()
        with snapshot.restored([]):
            pass

    for width, lora in ((256, False), (256, True), (1024, False), (1024, True)):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes))
        block, x = model.model.layers[0], torch.randn(4, 256, width, requires_grad=True)
        if lora:
            get_peft_model(model, LoraConfig(target_modules="all-linear"))
        apply_block_checkpointing(model)
        angles = model.model.rotary_emb(x, torch.arange(256)[None])
        step = seconds(lambda: block(x, position_embeddings=angles).sum().backward(), 1)  # noqa: B023
        state = seconds(keep_and_restore, 20)
        print(f"{width=} {lora=}: {state * 1e3:.2f} of {step * 1e3:.0f} ms, {state / step:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lazy-70b", action="store_true")
    parser.add_argument("--state", action="store_true", help="time the restoring of state")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if options.state:
        return state_cost()
    if options.lazy_70b:
        return fit_70b()
    points = compare(options.rounds)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
