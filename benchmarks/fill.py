"""One thread's fill rates, beside torch's and beside the rate of touching fresh memory at all.

python -m benchmarks.fill
"""

import itertools
import mmap
import time
from collections.abc import Callable

import torch

from paraminit import rng

STD = 0.02
MIB = 1 << 20
# One of two ranks' float32 shards of a 1.24B Llama, in MiB: the embedding and 16 layers.
LLAMA_SHARD = [501] + [8, 2, 2, 8, 32, 32, 32] * 16


def fastest(work: Callable[[], object], repeats: int, calls: int = 1) -> float:
    """Seconds for one call. What `work` returns is freed after the clock stops."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        results = [work() for _ in range(calls)]
        times.append((time.perf_counter() - began) / calls)
        del results
    return min(times)


def planned(kind: str, numel: int) -> rng.Draw:
    draw = rng.plan_draw(kind, torch.float32, numel, (0.0, STD), True)
    assert draw is not None
    return draw


def allocated(numel: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(rng.allocate(numel * dtype.itemsize))


def filled(kind: str, out: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Fill `out` as the second of two ranks would: skip the whole draw, then jump to its middle."""
    draw = planned(kind, 2 * out.numel())
    rng.fill(draw, rng.skip(generator, draw), out.numel(), out)
    return out


def touched(out: torch.Tensor) -> torch.Tensor:
    return out[:: mmap.PAGESIZE // out.itemsize].zero_()


def fill_rates(numel: int = 1 << 26, repeats: int = 5) -> dict[str, tuple[float, float]]:
    """Millions of elements a second on one thread, as (paraminit, torch), by kind of work."""
    generator, warm = torch.Generator(), allocated(numel).zero_()
    works = {
        "first touch of fresh memory, no values": (
            lambda: touched(allocated(numel)),
            lambda: touched(torch.empty(numel)),
        ),
        "normal_, fresh memory": (
            lambda: filled("normal", allocated(numel), generator),
            lambda: torch.empty(numel).normal_(0, STD, generator=generator),
        ),
        "normal_ cast to bfloat16, fresh memory": (
            lambda: filled("normal", allocated(numel, torch.bfloat16), generator),
            lambda: torch.empty(numel).normal_(0, STD, generator=generator).bfloat16(),
        ),
        "normal_, touched memory": (
            lambda: filled("normal", warm, generator),
            lambda: warm.normal_(0, STD, generator=generator),
        ),
        "uniform_, touched memory": (
            lambda: filled("uniform", warm, generator),
            lambda: warm.uniform_(0, STD, generator=generator),
        ),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {
            name: (numel / 1e6 / fastest(ours, repeats), numel / 1e6 / fastest(torchs, repeats))
            for name, (ours, torchs) in works.items()
        }
    finally:
        torch.set_num_threads(threads)


def call_times() -> dict[str, float]:
    """Microseconds for each of the calls that a model with many tensors makes most."""
    generator, out = torch.Generator(), torch.empty(4096)
    small, large, position = (
        planned("normal", 1024),
        planned("normal", 10**9),
        rng.Position.of(generator),
    )
    new_counts = itertools.count(10**9, 1 << 16)
    works = {
        "skip 1,024 elements": lambda: rng.skip(generator, small),
        "skip 1e9 elements, a count met before": lambda: rng.skip(generator, large),
        "skip 1e9 elements, a new count": lambda: rng.skip(
            generator, planned("normal", next(new_counts))
        ),
        "jump, then fill 4,096 normals": lambda: rng.fill(large, position, 10**8, out),
    }
    return {name: 1e6 * fastest(work, repeats=10, calls=10) for name, work in works.items()}


def llama_shard_seconds(repeats: int = 3) -> float:
    """Allocating and filling 618M float32 normals, in the tensors of a real shard."""
    generator = torch.Generator()
    sizes = [size * MIB // 4 for size in LLAMA_SHARD]
    return fastest(lambda: [filled("normal", allocated(n), generator) for n in sizes], repeats)


def main() -> None:
    status = rng.kernel_status()
    print(f"kernel: {status.name} ({status.reason})\n")
    print(f"{'million elements a second':42}{'paraminit':>10}{'torch':>8}{'ratio':>8}")
    for name, (ours, torchs) in fill_rates().items():
        print(f"{name:42}{ours:10,.0f}{torchs:8,.0f}{ours / torchs:8.1f}")
    print()
    for name, microseconds in call_times().items():
        print(f"{name:42}{microseconds:10,.0f} µs")
    print(f"{'a Llama shard of 618M normals':42}{llama_shard_seconds():10.2f} s")


if __name__ == "__main__":
    main()
