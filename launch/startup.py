"""What building the model cost, and whether it gave the right weights."""

import contextlib
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig

import paraminit
from jobs import Job
from models import construct, count_parameters

MIB = 2**20
# Above this, a plain build is what the job cannot afford.
MOST_PARAMETERS_TO_COMPARE = 2 * 10**9


@contextlib.contextmanager
def measured(job: Job, options: Namespace) -> Iterator[None]:
    """Print the time and peak memory of the block, on the rank where each is highest."""
    ranks = f"{dist.get_world_size()} {job.device.type} rank(s)"
    job.say(f"Building {options.model} with {options.engine} on {ranks}")
    dist.barrier()
    began, before = time.perf_counter(), _host_peak()
    yield
    on_device = 0 if job.device.type == "cpu" else torch.accelerator.max_memory_allocated()
    costs = torch.tensor([time.perf_counter() - began, _host_peak() - before, before, on_device])
    dist.all_reduce(costs, dist.ReduceOp.MAX)
    seconds, added, before, on_device = costs.tolist()
    job.say(
        f"Built in {seconds:.2f} s. Peak memory of a rank: {added / MIB:,.0f} MiB on top of "
        f"{before / MIB:,.0f} MiB for Python and its libraries"
        + (f", and {on_device / MIB:,.0f} MiB on its GPU" if on_device else "")
    )


def compare_with_plain_build(
    model: nn.Module, config: PreTrainedConfig, job: Job, options: Namespace
) -> None:
    """Rank 0 builds the whole model without paraminit. Every rank stops if the weights differ."""
    ours = paraminit.fingerprint(model)
    count = count_parameters(config, options.lora)
    job.say(f"{count / 1e6:,.1f}M parameters, fingerprint {ours}")
    if options.weights or options.recipe.storage or count > MOST_PARAMETERS_TO_COMPARE:
        return
    began, plain = time.perf_counter(), [None]
    if dist.get_rank() == 0:
        dtype = next(model.parameters()).dtype
        plain = [paraminit.fingerprint(_build_plainly(config, options, dtype))]
    dist.broadcast_object_list(plain)
    if plain[0] != ours:
        sys.exit(f"The weights differ from a plain build's, whose fingerprint is {plain[0]}.")
    job.say(f"Equal to a plain build, bit for bit (checked in {time.perf_counter() - began:.1f} s)")


def _build_plainly(config: PreTrainedConfig, options: Namespace, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(options.seed)
    model = construct(config, options.lora, options.pretrained, options.recipe.materialize.strict)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _host_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
