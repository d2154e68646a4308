"""ZeRO-3 start-up, from the first constructor to filled partitions, against `zero.Init`."""

import argparse
import logging
from typing import Any

import transformers
from torch import nn
from transformers.integrations import HfDeepSpeedConfig

from benchmarks import harness
from benchmarks.models import LLAMAS, Build, llama_config
from paraminit import InitContext

RANKS = 2
CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def _prepare(size: str) -> transformers.LlamaConfig:
    """DeepSpeed's start and transformers' imports are not timed, for either method."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # all-reduce only; slow to build
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed()
    assert transformers.AutoModelForCausalLM and transformers.LlamaForCausalLM
    return llama_config(size)


def zero_init(size: str) -> Build:
    """Through `from_config`, which enters `zero.Init` and then runs the model's own initialiser."""
    config = _prepare(size)

    def work() -> nn.Module:
        alive = HfDeepSpeedConfig(CONFIG)  # transformers holds it by a weak reference
        model = transformers.AutoModelForCausalLM.from_config(config)
        assert alive.is_zero3() and all(hasattr(p, "ds_tensor") for p in model.parameters())
        return model

    return work


def ours(size: str) -> Build:
    config = _prepare(size)
    return InitContext(deepspeed=CONFIG)(lambda: transformers.LlamaForCausalLM(config))


def measure(size: str = "1.24B") -> dict[str, Any]:
    """One run of each, in new ranks. `memory_bound` is 1.05 × the partition + 128 MiB."""
    peer, own = (harness.measure(method, size, ranks=RANKS) for method in (zero_init, ours))
    return {
        "zero.Init": peer,
        "paraminit": own,
        "speedup": peer.seconds / own.seconds,
        "memory_bound": 1.05 * own.shard + 128,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=LLAMAS, default="1.24B")
    figures = measure(parser.parse_args().size)
    runs = {name: figures[name] for name in ("zero.Init", "paraminit")}
    rows = [[n, f"{r.seconds:.2f}", f"{r.peak:,.0f}", f"{r.shard:,.0f}"] for n, r in runs.items()]
    print(harness.table(["Method", "Seconds", "Peak MiB", "Partition MiB"], rows))
    print(f"\n{figures['speedup']:.1f}× faster; the bound is {figures['memory_bound']:,.0f} MiB")


if __name__ == "__main__":
    main()
