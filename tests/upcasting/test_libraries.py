"""Models of transformers and diffusers, with PEFT's LoRA."""

import copy
import sys

import pytest
import torch

from paraminit import HookRegistry, apply_block_checkpointing, apply_layerwise_upcasting
from tests.ranks import run_ranks
from tests.upcasting.common import E4M3, assert_same_state, cast_with_twin, gradients

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

IDS = torch.arange(12).view(2, 6)


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=33,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).to(dtype).requires_grad_(False)


def with_lora(model, targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def assert_same_training(model, twin):
    for each in (model, twin):
        each(input_ids=IDS, labels=IDS).loss.backward()
    assert all(gradient.any() for gradient in gradients(model).values())
    assert_same_state(gradients(model), gradients(twin))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_may_be_added_before_or_after(lora_first, dtype):
    model = with_lora(llama(dtype)) if lora_first else llama(dtype)
    twin = cast_with_twin(model, compute=dtype)
    if not lora_first:
        model, twin = with_lora(model), with_lora(twin)
    assert model.dtype == dtype
    assert_same_training(model, twin)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_dora_and_an_embedding_adapter_read_the_stored_weights():
    model = llama()
    twin = cast_with_twin(model)
    targets = ("v_proj", "embed_tokens")
    assert_same_training(*(with_lora(each, targets, use_dora=True) for each in (model, twin)))


@pytest.mark.parametrize("mode", ["full", "selective", "offload"])
@pytest.mark.parametrize("cast_first", [False, True])
def test_block_checkpointing_gives_the_same_gradients(cast_first, mode):
    model, twin = with_lora(llama()), with_lora(llama())
    steps = [
        lambda m: apply_block_checkpointing(m, mode=mode),
        lambda m: apply_layerwise_upcasting(m, E4M3, torch.float32),
    ]
    for step in reversed(steps) if cast_first else steps:
        step(model.train())
    twin.load_state_dict(model.state_dict())
    assert_same_training(model, twin)


def test_a_frozen_adapter_stays_precise_and_merges_once_the_cast_is_removed():
    model = with_lora(llama(), inference_mode=True)
    twin = cast_with_twin(model)
    model.set_adapter("default")
    with pytest.raises(RuntimeError, match="read-only"):
        copy.deepcopy(model).merge_and_unload()
    HookRegistry(model).remove("layerwise_upcasting", recurse=True)
    assert_same_state(model.merge_and_unload().state_dict(), twin.merge_and_unload().state_dict())


def test_save_pretrained_writes_a_stock_checkpoint(tmp_path):
    model = llama()
    twin = cast_with_twin(model)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(loaded.state_dict(), twin.state_dict())
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), twin.generate(IDS, **options))


def test_t5_keeps_the_layers_that_it_lists():
    config = transformers.T5Config(
        vocab_size=33, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    twin = copy.deepcopy(model)
    report = apply_layerwise_upcasting(model, E4M3, torch.float32)
    assert {name.split(".")[-2] for name in report.skipped} == {"wo"}
    twin.load_state_dict(model.state_dict())
    assert torch.equal(model(IDS, labels=IDS).logits, twin(IDS, labels=IDS).logits)


def test_a_diffusers_unet_keeps_the_layers_that_it_lists():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DModel(
        block_out_channels=(4, 4),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
    ).requires_grad_(False)
    model._skip_layerwise_casting_patterns = ["conv_out"]
    twin = cast_with_twin(model.bfloat16(), compute=torch.bfloat16)
    assert (model.dtype, type(model.conv_out.weight)) == (torch.bfloat16, torch.nn.Parameter)
    x = torch.randn(1, 3, 4, 4).bfloat16()
    assert torch.equal(model(x, 3).sample, twin(x, 3).sample)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc for the memory in use")
@pytest.mark.parametrize("name", ["llama", "flux"])
@pytest.mark.parametrize("world_size", [0, 2])
def test_lora_training_holds_about_half_the_bytes_of_bfloat16(name, world_size):
    ratios = run_ranks(world_size, _held, name, world_size) if world_size else [_held(name, 0)]
    assert all(0.45 < ratio <= 0.55 for ratio in ratios)


def _held(name, world_size):
    from benchmarks import upcasting

    make = getattr(upcasting, name)
    stock, _ = upcasting.held_after_forward(make, "bf16", world_size)
    ours, report = upcasting.held_after_forward(make, "paraminit", world_size)
    return 1 - (stock - ours) / (report.bytes_before / (world_size or 1))


@pytest.mark.slow
def test_gpt2_keeps_its_perplexity_and_scaling_helps():
    from benchmarks.upcasting import gpt2_errors

    errors = {method: rows.mean(1) for method, rows in gpt2_errors().items()}
    assert errors["scaled"][0].exp() < 1.02
    assert (errors["scaled"] < errors["plain"]).all()
