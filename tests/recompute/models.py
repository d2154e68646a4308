"""Small models with their batches, and ways to watch a training step."""

from collections import Counter
from contextlib import nullcontext

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


def llama(layers=4, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 88, "vocab_size": 64, "use_cache": False}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes | heads | options))
    tokens = torch.randint(64, (4, 32))
    return model, {"input_ids": tokens, "labels": tokens}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "vocab_size": 64}
    config = T5Config(num_layers=3, num_decoder_layers=2, decoder_start_token_id=0, **sizes)
    batch = {"input_ids": torch.randint(64, (4, 32)), "labels": torch.randint(64, (4, 24))}
    return T5ForConditionalGeneration(config), batch


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = ViTConfig(
        num_hidden_layers=3, image_size=24, patch_size=4, hidden_dropout_prob=0.1, **sizes
    )
    batch = {"pixel_values": torch.randn(4, 3, 24, 24), "labels": torch.randint(2, (4,))}
    return ViTForImageClassification(config), batch


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=8,
        dropout=0.1,
    )
    batch = {"sample": torch.randn(2, 4, 16, 16), "encoder_hidden_states": torch.randn(2, 5, 8)}
    return model, batch | {"timestep": torch.tensor([3, 500])}


MODELS = {"llama": llama, "t5": t5, "vit": vit, "unet": unet}


def build(kind, **options):
    torch.manual_seed(0)
    return MODELS[kind](**options)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        return self.proj(x).tanh()


class GroupedQueryAttention(Attention):
    pass


class FeedForward(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 8), nn.Tanh())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.mlp = nn.LayerNorm(8), GroupedQueryAttention(), FeedForward()

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return (x + self.mlp(x)).sin()


class Toy(nn.Module):
    def __init__(self, count=8, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(count))
        self.head = nn.Bilinear(8, 8, 1)

    def forward(self, x, *args):
        for layer in self.layers:
            x = layer(x, *args)
        return self.head(x, x).mean()


def loss_of(output):
    if isinstance(output, torch.Tensor):
        return output
    return output["loss"] if "loss" in output else output["sample"].float().square().mean()


def gradients(model, batch, autocast=False):
    """Those of one seeded step, by name, and where the step leaves the generator."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu") if autocast else nullcontext():
        loss = loss_of(model(**batch))
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach(), "generator": torch.get_rng_state()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def recomputed(model, batch):
    """The names of the childless modules that run again in the backward pass."""
    calls = Counter()
    handles = [
        module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
        for name, module in model.named_modules()
        if not any(True for _ in module.children())
    ]
    loss = loss_of(model(**batch))
    calls.clear()
    loss.backward()
    for handle in handles:
        handle.remove()
    assert set(calls.values()) <= {1}
    return set(calls)


def allocated_by_forward(model, batch, autocast=False):
    """By the allocator's own account."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        with torch.autocast("cpu") if autocast else nullcontext():
            output = model(**batch)
    del output
    events = profiler.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")
