"""Resume a Llama of 303M parameters and its AdamW, with the line and in the usual ways.

python -m benchmarks.resharding [zero] [fsdp]

`zero` moves ZeRO-3 from 2 ranks onto 3. `fsdp` resumes a full FSDP2 checkpoint on the 2 ranks that
saved it, into a new optimizer and on simulated GPUs if there are no others. The clock runs for the
load alone, with the checkpoint in the page cache. Both ways must give the same weights and moments.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import paraminit
from benchmarks import checkpoints
from benchmarks.harness import MIB, Run, measure, return_freed_memory, table
from benchmarks.models import llama_config
from paraminit.ranks.devices import job_device
from paraminit.ranks.dtensor import local
from tests.gpu import SIMULATED, run_on_gpus, simulator

Work = Callable[[], nn.Module]
TAG, UNIVERSAL = "step-1", "universal"
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32_000, "head_dim": 256}


def _lazy(dtype: torch.dtype) -> nn.Module:
    import transformers

    (config := llama_config("10M", layers=21)).update(SIZES)
    torch.manual_seed(0)
    with paraminit.InitContext(lazy=True, dtype=dtype):
        return transformers.LlamaForCausalLM(config)


def _loss(model: nn.Module) -> torch.Tensor:
    tokens = torch.arange(4, device=job_device())[None]
    return model(tokens, labels=tokens).loss


def _moments(state: Any, stepped: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [state[tensor][key] for tensor in stepped for key in ("exp_avg", "exp_avg_sq")]


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _zero3(is_universal: bool = False) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "checkpoint": {"load_universal": is_universal},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    }
    paraminit.materialize(model := _lazy(torch.bfloat16), deepspeed=config)
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, config=config, optimizer=optimizer)[0]


def write_zero3(folder: Path) -> Work:
    (engine := _zero3()).backward(_loss(engine))
    engine.step()
    engine.save_checkpoint(str(folder), TAG)
    return nn.Module


def to_universal(folder: Path) -> Work:
    from deepspeed.checkpoint import ds_to_universal

    sys.argv[1:] = [f"--input_folder={folder / TAG}", f"--output_folder={folder / UNIVERSAL}"]
    # Its workers would otherwise inherit `spawn` from the harness, and each import DeepSpeed.
    torch.multiprocessing.set_start_method("fork", force=True)
    # A forked worker hangs in OpenMP if its parent has used several threads.
    torch.set_num_threads(1)

    def work() -> nn.Module:
        with contextlib.redirect_stdout(sys.stderr):
            ds_to_universal.main(ds_to_universal.parse_arguments())
        return nn.Module()

    return work


def load_zero3(folder: Path, enabled: bool) -> Work:
    engine = _zero3(is_universal=not enabled)
    if enabled:
        paraminit.enable()

    def work() -> nn.Module:
        engine.load_checkpoint(str(folder))
        masters = engine.optimizer.fp32_partitioned_groups_flat
        tensors = [*masters, *_moments(engine.optimizer.optimizer.state, masters)]
        # The harness takes a digest of these parameters.
        return nn.ParameterList(nn.Parameter(tensor.detach()) for tensor in tensors)

    dist.barrier()
    return work


def _fsdp2() -> tuple[Any, nn.Module, Any]:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    return_freed_memory()
    if SIMULATED:
        simulator.stop_checking_copies()
    os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch` does
    plugin = FullyShardedDataParallelPlugin(
        2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    with paraminit.enable():
        optimizer = torch.optim.AdamW((model := _lazy(torch.bfloat16)).parameters())
        return accelerator, *accelerator.prepare(model, optimizer)


def write_fsdp2(folder: Path) -> None:
    accelerator, model, optimizer = _fsdp2()
    accelerator.backward(_loss(model))
    optimizer.step()
    accelerator.save_state(str(folder))


def load_fsdp2(folder: Path, enabled: bool) -> Run:
    """Its `shard` is the size of the moments, which any resume has to add."""
    accelerator, model, optimizer = _fsdp2()
    with paraminit.enable() if enabled else contextlib.nullcontext():
        seconds, peak = checkpoints.measure(lambda: accelerator.load_state(str(folder)))
    moments, digest = _moments(optimizer.state, model.parameters()), hashlib.sha1()
    for tensor in (*model.parameters(), *moments):
        digest.update(local(tensor).detach().cpu().view(torch.uint8).numpy().data)
    size = sum(local(each).nbytes for each in moments) / MIB
    return Run(seconds, peak, size, digest.hexdigest(), system=0, cpu=0)


def _row(name: str, run: Run, ours: Run, more: float) -> list[str]:
    against = f"{run.seconds / ours.seconds:.1f}×"
    return [name, f"{run.seconds:.2f}", against, f"{run.peak:,.0f}", f"{more:,.0f}"]


def _check_same(stock: Run, ours: Run) -> None:
    if stock.digest != ours.digest:
        raise AssertionError("The two ways have restored different values.")


def zero(root: Path) -> str:
    measure(write_zero3, root, ranks=2)
    os.sync()
    saved = _bytes_in(root)
    ours = measure(load_zero3, root, True, ranks=3, touch=1000)
    by_us = _bytes_in(root) - saved
    converting = measure(to_universal, root, touch=3000)
    os.sync()
    loading = measure(load_zero3, root, False, ranks=3, touch=1000)
    _check_same(loading, ours)
    stock = loading._replace(seconds=converting.seconds + loading.seconds)
    rows = [
        _row("`ds_to_universal`, then a load", stock, ours, (_bytes_in(root) - saved) / MIB),
        _row("The load of that alone", loading, ours, 0),
        _row("**`load_checkpoint` with the line**", ours, ours, by_us / MIB),
    ]
    return table(
        ["Method", "Seconds", "Against ours", "MiB added by the load", "MiB written"], rows
    )


def fsdp(root: Path) -> str:
    run_on_gpus(2, write_fsdp2, root, timeout=900)
    os.sync()
    by_rank = (run_on_gpus(2, load_fsdp2, root, on, timeout=900) for on in (False, True))
    stock, ours = (
        max(runs)._replace(peak=max(r.peak for r in runs), digest="".join(r.digest for r in runs))
        for runs in by_rank
    )
    _check_same(stock, ours)
    runs = {"`load_state`": stock, "**`load_state` with the line**": ours}
    rows = [_row(name, run, ours, run.peak - run.shard) for name, run in runs.items()]
    return table(["Method", "Seconds", "Against ours", "Added MiB", "Beyond the moments"], rows)


if __name__ == "__main__":
    from benchmarks import resharding  # under its own name, by which the ranks can import it

    for part in (resharding.zero, resharding.fsdp):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                print(part(Path(scratch)), end="\n\n", flush=True)
