import pytest
import torch
import torch.distributed as dist

from paraminit import LPLayerNorm, apply_fast_norms, apply_low_precision_norms
from paraminit.norms import blocked
from tests.norms.common import change, mixed_model, sample, scramble, shard_and_change
from tests.ranks import run_ranks


def on_the_kernel(job):
    blocked.MIN_ELEMENTS = 0  # Ranks are new processes, which no fixture reaches.
    return job()


def loss_of(model, seed):
    return (model(sample(seed=seed)) * sample(seed=9)).mean()


def train(model):
    """Two steps. A plain model sees the batches of both ranks, and a sharded one its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seeds = [dist.get_rank()] if dist.is_initialized() else [0, 1]
    for _ in range(2):
        optimizer.zero_grad()
        torch.stack([loss_of(model, seed) for seed in seeds]).mean().backward()
        optimizer.step()
    return model(sample()).detach()


def with_fsdp2():
    from torch.distributed.fsdp import FSDPModule

    outputs = []
    for first in (True, False):
        model = scramble(mixed_model())
        shard_and_change(model, first)
        assert type(model[2]).__bases__ == (FSDPModule, LPLayerNorm)
        assert type(model[4]).__name__ == "FSDPFastHandRMSNorm"
        outputs.append(train(model))
    return outputs


def with_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    outputs = []
    for use_orig_params in (True, False):
        model = FullyShardedDataParallel(
            scramble(mixed_model()), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        # A hand-written norm cannot be checked on the piece of its weight that a rank has.
        assert list(apply_fast_norms(model).skipped) == ["_fsdp_wrapped_module.4"] * use_orig_params
        apply_low_precision_norms(model)
        outputs.append(train(model))
    return outputs


def with_zero3():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 1000,
        },
    }
    outputs = []
    for first in (True, False):
        model = scramble(mixed_model())
        if first:
            change(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if not first:
            change(engine)
        assert model[4].weight.numel() == 0
        for _ in range(2):
            engine.backward(loss_of(engine, dist.get_rank()))
            engine.step()
        outputs.append(engine(sample()).detach())
    return outputs


@pytest.mark.parametrize("job", [with_fsdp2, with_fsdp1, with_zero3])
def test_norms_changed_before_or_after_sharding_train_like_stock_ones(job):
    expected = train(scramble(mixed_model()))
    for outputs in run_ranks(2, on_the_kernel, job):
        torch.testing.assert_close(outputs, [expected] * 2, rtol=1e-4, atol=1e-4)
