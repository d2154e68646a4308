"""Tensor and expert parallelism through `prepare`."""

import pytest
import torch
import transformers

import paraminit
from tests.context import test_sharded_init as sharded_init
from tests.gpu import SIMULATED, own_gpu
from tests.gpu.common import devices_of
from tests.oracle import lazily, plainly
from tests.recipe import layouts
from tests.recipe.test_rollback import FILLING, fail_at
from tests.zero import start_engine, zero_config


@pytest.mark.cuda(ranks=2)
@pytest.mark.parametrize(("build", "tp", "ep"), [(layouts.llama, 2, 1), (layouts.mixtral, 1, 2)])
def test_a_split_model_trains_on_its_gpus_and_is_saved_whole(build, tp, ep, tmp_path):
    model, config = lazily(build), {"sharding": {"tensor_parallel": tp, "expert_parallel": ep}}
    fail_at(FILLING, model, config, rank=1)
    paraminit.prepare(model, config)
    assert devices_of([*model.parameters(), *model.buffers()]) == {own_gpu()}
    layouts.assert_trains_as(model, plainly(build), tp, own_gpu(), 1e-5 if SIMULATED else 1e-3)
    paraminit.save(model, tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert paraminit.fingerprint(saved) == paraminit.fingerprint(model)


@pytest.mark.cuda(ranks=2)
def test_a_model_that_is_initialised_after_sharding_gets_the_plain_values():
    def initialised(model):
        return sharded_init.initialised(model, sharded_init.INITIALISERS[:4])

    model = initialised(paraminit.shard(lazily(sharded_init.build)))
    paraminit.materialize(model)
    assert devices_of(model.parameters()) == {own_gpu()}
    expected = initialised(plainly(sharded_init.build))
    assert paraminit.fingerprint(model) == paraminit.fingerprint(expected)


@pytest.mark.cuda(ranks=2)
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_clipping_takes_out_deepspeeds_loss_scale(stage):
    config = zero_config(stage) | {"fp16": {"enabled": True, "loss_scale": 64}}
    engine = start_engine(torch.nn.Linear(4, 1, bias=False), config)
    engine.backward(engine(torch.ones(4, dtype=torch.float16, device=own_gpu())).sum())
    assert paraminit.clip_grad_norm_(engine, 0.5).item() == pytest.approx(2)
    assert paraminit.clip_grad_norm_(engine, 0.5).item() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.cuda(ranks=2)
@pytest.mark.parametrize(
    "config",
    [
        zero_config(1, "bf16") | {"data_types": {"grad_accum_dtype": "fp32"}},
        zero_config(0) | {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    ],
    ids=["float32 accumulation", "autocast"],
)
def test_deepspeed_steps_with_the_clipped_gradients(config):
    layer = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    engine = start_engine(layer, config, lr=1.0)
    engine.backward(engine(torch.ones(4).to(layer.weight)).float().sum() / 4)
    assert paraminit.clip_grad_norm_(engine, 0.25).item() == pytest.approx(0.5)
    engine.step()
    assert layer.weight.float().norm().item() == pytest.approx(0.25, rel=1e-2)
