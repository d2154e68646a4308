"""Weights that are loaded into a running DeepSpeed engine outlast its next step."""

import pytest
import torch
from torch import nn

from paraminit import WeightsError, load
from tests.loading.common import state_of, trained
from tests.oracle import plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, start_engine, zero_config

HPZ = {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
CONFIGS = {
    "stage 0": zero_config(0, "bf16"),
    "stage 1": zero_config(1),
    "BF16_Optimizer": zero_config(1, "bf16") | {"data_types": {"grad_accum_dtype": "fp32"}},
    "stage 2": zero_config(2, "bf16"),
    "stage 2, round robin": zero_config(2, "bf16", round_robin_gradients=True),
    "stage 2, offloaded": zero_config(2, "bf16", offload_optimizer={"device": "cpu"}),
    "stage 3, offloaded": zero_config(3, "bf16", offload_optimizer={"device": "cpu"}),
    "stage 3": zero_config(3),
    "stage 3, hpZ": zero_config(3, **HPZ),
}


def build():
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 3))
    model[1].requires_grad_(False)
    return model


def started(model, config):
    if "zero_hpz_partition_size" in config["zero_optimization"]:
        quick_deepspeed().zero.Init(module=model, config_dict_or_path=config)
    return start_engine(model, config)


def outputs(engine, steps=2):
    found = []
    for _ in range(steps):
        found.append(engine(torch.ones(1, 5, dtype=next(engine.parameters()).dtype)))
        engine.backward(found[-1].sum())
        engine.step()
    return torch.stack(found)


def load_between_steps():
    state = state_of(trained(build))
    # A load that fails on one rank leaves the master weights alone on all.
    engine, twin = (started(plainly(build), CONFIGS["stage 3"]) for _ in range(2))
    with pytest.raises((WeightsError, RuntimeError), match="missing"):
        load(engine, {"0.bias": state["0.bias"]} if torch.distributed.get_rank() else state)
    assert torch.equal(outputs(engine), outputs(twin))

    for name, config in CONFIGS.items():
        if "hpZ" not in name:  # DeepSpeed can start that only once in a process
            expected = outputs(started(trained(build), config))
        engine = started(model := plainly(build), config)
        outputs(engine, 1)
        load(engine, state)
        assert torch.equal(outputs(engine), expected), name
        for layer, saved in zip(model, trained(build), strict=True):
            load(layer, saved.state_dict())
        assert torch.equal(outputs(engine), expected), name
    assert model[1].weight.ds_secondary_tensor is not None

    # At stage 0 an engine puts this around FusedAdam, which takes a minute to compile.
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer

    model = plainly(build).half()
    fused = FP16_Optimizer(torch.optim.SGD(model.parameters()), engine)
    load(model, state)
    weights = [each.flatten() for each in model.parameters() if each.requires_grad]
    assert torch.equal(fused.fp32_groups_flat[0], torch.cat(weights).float())


def test_training_goes_on_from_the_loaded_weights():
    run_ranks(2, load_between_steps)
