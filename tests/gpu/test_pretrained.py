"""Lazy `from_pretrained`, `load` and `save`, on GPUs."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import paraminit
from paraminit import materialize, shard
from tests.gpu import own_gpu
from tests.gpu.common import (
    assert_holds,
    assert_trains,
    checkpoint_of,
    joined,
    lazy,
    llama,
    needs,
    rank,
)
from tests.oracle import lazily, plainly


def folder_of(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")  # on the first rank only
    dist.barrier()
    return tmp_path / "saved"


def device_map(folder):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=own_gpu(), dtype=torch.bfloat16)


def moved(folder):
    return AutoModelForCausalLM.from_pretrained(folder).cuda()


def new_head(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, device_map={"": rank()})


def resized(folder):
    model = moved(folder)
    model.resize_token_embeddings(140, mean_resizing=False)
    return model


def adapters(folder):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    return peft.get_peft_model(moved(folder), config)


@joined
@pytest.mark.parametrize(
    "build",
    [
        moved,
        resized,
        *(pytest.param(build, marks=needs("accelerate")) for build in (device_map, new_head)),
        pytest.param(adapters, marks=needs("peft")),
    ],
)
def test_from_pretrained_for_a_gpu_stays_lazy_and_exact(build, tmp_path):
    folder = folder_of(llama(1), tmp_path)
    model = lazily(lambda: build(folder))
    assert all(map(paraminit.is_lazy, model.parameters()))
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert torch.cuda.max_memory_allocated() < 0.3 * size
    materialize(shard(model))
    assert_holds(model, plainly(lambda: build(folder)))


@joined
@pytest.mark.parametrize("target", ["bound", "made_there", "sharded", "filled"])
def test_load(target, tmp_path):
    def made_there():
        with torch.device("cuda"):
            return llama()

    model = lazy(made_there if target == "made_there" else llama, "cuda")
    if target in ("sharded", "filled"):
        shard(model)
    if target == "filled":
        materialize(model)
    paraminit.load(model, checkpoint_of(llama(1), tmp_path))
    assert bool(torch.cuda.memory_allocated()) == (target == "filled")
    materialize(model if target in ("sharded", "filled") else shard(model))
    for name, tensor in llama(1).state_dict().items():
        assert torch.equal(model.state_dict()[name].full_tensor().cpu(), tensor), name
    if target != "made_there":  # whose buffers are the GPU's
        assert_trains(model, llama(1))


@joined
@pytest.mark.parametrize("state", ["lazy", "whole", "fsdp2", "fsdp1"])
def test_save(state, tmp_path):
    def build():
        with torch.device("cuda"):
            return llama()

    model = lazy(build)
    if state == "fsdp1":
        model = paraminit.shard_fsdp1(model)
    elif state != "lazy":
        materialize(shard(model) if state == "fsdp2" else model)
    paraminit.save(model, tmp_path / "out", dtype=torch.bfloat16)
    expected = build().bfloat16().cpu().state_dict()
    saved = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)
