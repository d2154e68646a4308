"""Accelerate and `Trainer` on two GPUs, with and without `paraminit.enable()`."""

import accelerate
import pytest
import torch
from packaging.version import Version

from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import (
    assert_each_rank_paid_for_its_part,
    be_script,
    size_of,
    with_and_without,
)
from tests.integrations.trainers.scripts import accelerate_loop, with_trainer

ENGINES = ["fsdp2", "fsdp2-efficient", "zero3", "ddp", "fsdp1", "fsdp1-efficient", "zero2"]
QUICK = {
    (accelerate_loop, "fsdp2", torch.float32),
    (accelerate_loop, "fsdp1-efficient", torch.float32),
    (with_trainer, "fsdp2-efficient", torch.bfloat16),
    (with_trainer, "zero3", torch.bfloat16),
    (with_trainer, "ddp", torch.float32),
}
MATRIX = [
    pytest.param(
        script,
        engine,
        dtype,
        id=f"{script.__name__}-{engine}-{str(dtype)[6:]}",
        marks=() if (script, engine, dtype) in QUICK else pytest.mark.slow,
    )
    for script in (accelerate_loop, with_trainer)
    for engine in ENGINES
    for dtype in (torch.float32, torch.bfloat16)
]


@pytest.mark.parametrize(("script", "engine", "dtype"), MATRIX)
def test_training_saving_and_resuming_are_the_scripts_own(script, engine, dtype, llama, tmp_path):
    first = with_and_without(script, llama, tmp_path, engine, dtype)
    is_sharded = engine not in ("ddp", "zero2")
    # DDP allocates buckets for the gradients, and FSDP1 flattens one unit at a time.
    peak = engine != "ddp" and not engine.startswith("fsdp1")
    assert_each_rank_paid_for_its_part(first, size_of(llama), parts=1 + is_sharded, peak=peak)

    # The checkpoint is the one that the run with the line wrote.
    job = llama, tmp_path, engine, dtype
    if engine.startswith("fsdp2") and Version(accelerate.__version__) < Version("1.16"):
        # Without the line, these releases go on from a sharded checkpoint with a new optimizer.
        resumed = run_on_gpus(2, be_script, script, True, *job, resume=True)
        torch.testing.assert_close(resumed[0].watch.weights, first[0].watch.weights, rtol=0, atol=0)
    else:
        resumed = with_and_without(script, *job, resume=True)
    assert resumed[0].watch.losses[-1] == first[0].watch.losses[-1]
