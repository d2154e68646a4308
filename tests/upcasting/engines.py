"""Sharding and training, for the tests on ranks."""

import copy

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.upcasting.common import batch


def shard(model, **options):
    for module in [*model.blocks, model]:
        fully_shard(module, **options)
    return model


def whole(state):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def train(model, steps=2):
    """Every rank takes the same batches, so the mean gradient is that of one process."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def zero3_config(dtype):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes long to compile.
    return {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "zero_allow_untested_optimizer": True,
    }


def engine_for(model, dtype):
    import deepspeed

    config = zero3_config(dtype)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def losses(engine):
    found = []
    for step in range(3):
        found.append(engine(batch(step)))
        engine.backward(found[-1])
        engine.step()
    return torch.stack(found)


def gathered_state(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return copy.deepcopy(model.state_dict())
