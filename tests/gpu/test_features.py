"""Checkpointing, low-precision storage and fast norms, on GPUs."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import paraminit
from paraminit import materialize, shard
from tests.gpu import SIMULATED, own_gpu
from tests.gpu.common import (
    CPU,
    assert_holds,
    assert_trains,
    checkpoint_of,
    joined,
    launched,
    lazy,
    llama,
    losses,
)


def activation_bytes(model, tokens):
    tokens = tokens.cuda()
    model(tokens).logits.sum().backward()  # cuBLAS keeps a workspace from its first call
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    output = model(tokens).logits
    kept = torch.cuda.memory_allocated() - before
    output.sum().backward()
    model.zero_grad()
    return kept


@joined
@pytest.mark.parametrize("mode", ["full", "selective", "offload"])
def test_checkpointing_frees_memory_and_repeats_the_gpus_dropout(mode):
    def run(target):
        model = lazy(lambda: llama(attention_dropout=0.5, attn_implementation="eager"))
        paraminit.apply_block_checkpointing(model, target, mode=mode)
        materialize(shard(model))
        kept = activation_bytes(model, torch.zeros(4, 64, dtype=torch.long))
        return kept, losses(model, own_gpu())

    (kept, ours), (all_kept, theirs) = run("all"), run("none")
    torch.testing.assert_close(ours, theirs, rtol=0 if SIMULATED else 1e-5, atol=0)
    assert kept < 0.8 * all_kept


@launched
@pytest.mark.parametrize(("device", "batch_on"), [("cuda", "cuda"), ("cuda", CPU), (None, CPU)])
@pytest.mark.quick_cases("None")
def test_a_budget_predicts_the_gpus_memory_wherever_the_batch_is(device, batch_on):
    model = lazy(device=device)
    tokens = torch.zeros(4, 64, dtype=torch.long, device=batch_on)
    policy = paraminit.apply_block_checkpointing(model, budget="2MiB", example_inputs=tokens)
    materialize(model, device="cuda")
    assert activation_bytes(model, tokens) == pytest.approx(policy.activation_bytes, rel=0.02)


@launched
@pytest.mark.parametrize("engine", ["none", "ddp", "fsdp1", "fsdp2"])
@pytest.mark.quick_cases("fsdp2")
def test_prepare_fits_the_budget_for_the_gpu(engine):
    tokens, budget = torch.zeros(4, 128, dtype=torch.long), 6 * 2**20
    config = {"version": 1, "checkpointing": {"budget": budget}, "sharding": {"engine": engine}}
    model = paraminit.prepare(lazy(), config, example_inputs=tokens)
    if engine != "none":
        assert_trains(model, llama())
    gathered = 4 * llama().num_parameters() if "fsdp" in engine else 0
    assert activation_bytes(model, tokens) <= budget + gathered


@joined
@pytest.mark.parametrize("how", ["lazy", "real", "weights", "cpu_offload"])
def test_fp8_storage_trains_and_survives_its_state_dict(how, tmp_path):
    def stored(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" in name)
        paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
        return model

    offload = {"offload_policy": CPUOffloadPolicy()} if how == "cpu_offload" else {}
    model = shard(stored(llama().cuda() if how == "real" else lazy()), **offload)
    materialize(model, weights=checkpoint_of(llama(1), tmp_path) if how == "weights" else None)
    plain, home = stored(llama(1 if how == "weights" else 0)), CPU if offload else None
    assert_holds(model, plain, parameters_on=home)
    model.load_state_dict(model.state_dict())
    assert_trains(model, plain, parameters_on=home)


@launched
def test_fast_norms_under_mixed_precision():
    paraminit.apply_fast_norms(model := lazy())
    materialize(shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    assert_trains(model, llama(), tolerance=2e-2)
