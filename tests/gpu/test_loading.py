"""Load hooks, running engines, slow storage and folders with two saves, on GPUs."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaForSequenceClassification

import paraminit
from paraminit import WeightsError, load, materialize, shard
from tests.gpu import own_gpu
from tests.gpu.common import (
    assert_holds,
    batches,
    checkpoint_of,
    joined,
    launched,
    lazy,
    llama,
    needs,
    rank,
    world_size,
)
from tests.loading.test_hooks import Shifted, Transposed, clamped, split, values
from tests.loading.test_running_engine import HPZ, started
from tests.weights.test_slow_storage import Remote
from tests.zero import start_engine, zero_config


def hooked():
    return nn.Sequential(Shifted(4, 3), Transposed(4, 3), split(), clamped())


@joined
@pytest.mark.parametrize("target", ["sharded", "filled", "whole"])
def test_load_hooks_run(target):
    state = {f"{layer}.bias": values(3) for layer in (0, 1, 3)} | {"2.qk": values(6, 4)}
    state |= {"0.weight": values(3, 4), "1.kernel": values(4, 3), "3.weight": values(3, 4)}
    (plain := hooked()).load_state_dict(state)
    model = hooked().to(own_gpu()) if target == "whole" else lazy(hooked, "cuda")
    if target in ("sharded", "filled"):
        shard(model)
    if target == "filled":
        materialize(model)
    load(model, {key: tensor.to(own_gpu()) for key, tensor in state.items()}, strict=True)
    materialize(model)
    assert_holds(model, plain)


def logits_in_training(engine):
    found = []
    for tokens in batches()[:2]:
        output = engine(tokens.to(own_gpu()), labels=tokens.to(own_gpu()))
        engine.backward(output.loss)
        engine.step()
        found.append(output.logits.detach())
    return torch.stack(found)


@launched
@needs("deepspeed")
def test_a_running_engine_trains_on_from_the_loaded_weights(tmp_path):
    def small(seed):
        return llama(seed, num_hidden_layers=1)

    offloaded = zero_config(3, "bf16", offload_optimizer={"device": "cpu"})
    for config in (zero_config(2, "bf16"), zero_config(3, "bf16"), offloaded):
        expected = logits_in_training(start_engine(small(1), config))
        logits_in_training(engine := start_engine(small(0), config))
        load(engine, checkpoint_of(small(1), tmp_path))
        assert torch.equal(logits_in_training(engine), expected), config

    config = zero_config(3, **HPZ | {"zero_hpz_partition_size": world_size()})
    expected = logits_in_training(start_engine(small(1), zero_config(3)))
    engine = started(model := small(0), config)
    engine(batches()[0].to(own_gpu()))  # only a forward pass leaves the copies in use
    assert world_size() == 1 or model.lm_head.weight.ds_secondary_tensor is not None
    load(engine, checkpoint_of(small(1), tmp_path))
    assert torch.equal(logits_in_training(engine), expected)


@joined
@pytest.mark.parametrize("target", ["lazy", "filled"])
def test_reader_threads_fill_the_ranks_own_gpu(target, tmp_path):
    model, path = shard(lazy(dtype=torch.bfloat16)), checkpoint_of(llama(1), tmp_path)
    if target == "filled":
        materialize(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", remote := Remote())
        materialize(model, weights=path, threads=1)
    assert any(thread.name.startswith("paraminit-read") for thread in remote.threads)
    for name, tensor in llama(1).state_dict().items():
        assert torch.equal(model.state_dict()[name].full_tensor().cpu(), tensor.bfloat16()), name


@joined
@needs("peft")
@pytest.mark.filterwarnings("ignore:.*were not loaded")
def test_ties_heads_adapters_and_rank_files(tmp_path):
    import peft

    def tied(seed=0):
        return llama(seed, tie_word_embeddings=True)

    def classifier():
        torch.manual_seed(0)
        return LlamaForSequenceClassification(llama(None).config)

    def adapted(seed=0):
        return peft.get_peft_model(llama(seed), peft.LoraConfig(r=2, init_lora_weights=False))

    tied(1).save_pretrained(folder := tmp_path / "tied")
    dist.barrier()  # only the first rank writes
    materialize(model := shard(lazy(tied)), weights=folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_holds(model, tied(1))
    with pytest.raises(WeightsError, match=r"lm_head\.weight.*tied to"):
        materialize(shard(lazy()), weights=folder)

    (plain := classifier()).load_state_dict(llama(1).state_dict(), strict=False)
    materialize(
        model := shard(lazy(classifier)), weights=(base := checkpoint_of(llama(1), tmp_path))
    )
    assert_holds(model, plain)

    adapted(1).save_pretrained(folder := tmp_path / f"adapter{rank()}")
    materialize(model := shard(lazy(adapted)), weights=[base, folder])
    assert_holds(model, adapted(1))

    (folder := tmp_path / "ranks").mkdir(exist_ok=True)
    torch.save(materialized(lambda: llama(1)).state_dict(), folder / f"rank{rank()}.pt")
    dist.barrier()
    materialize(model := shard(lazy()), weights=folder)
    assert_holds(model, llama(1))


@joined
def test_two_saves_that_differ_in_one_ranks_part_fail_on_all_ranks(tmp_path):
    def save_beside(state):
        if rank() == 0:
            save_file(state, tmp_path / "model.safetensors")
        dist.barrier()

    dcp.save(materialized(lambda: llama(1)).state_dict(), checkpoint_id=tmp_path)
    (state := llama(1).state_dict())["lm_head.weight"][100, 7] += 1
    save_beside(state)
    with pytest.raises((WeightsError, RuntimeError), match=r"two saves.*lm_head\.weight"):
        materialize(model := shard(lazy()), weights=tmp_path)
    assert paraminit.is_lazy(model)
    save_beside(llama(1).state_dict())
    materialize(model, weights=tmp_path)
    assert_holds(model, llama(1))


def materialized(build):
    materialize(model := shard(lazy(build)))
    return model


@joined
def test_a_write_to_the_copy_of_a_stored_weight_is_noticed(tmp_path):
    def stored():
        model = llama().requires_grad_(False)
        paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
        return model

    state, tokens = (model := materialized(stored)).state_dict(), batches()[0].to(own_gpu())
    model(tokens)
    if rank() == 0:
        state["model.layers.0.mlp.up_proj.weight"].to_local().data.zero_()
    del state
    with pytest.raises(RuntimeError, match=r"up_proj\.weight was changed in a state_dict"):
        paraminit.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
