"""The models that the start-up benchmarks build. Each function returns a builder.

Each imports its own library, since torchtitan needs an environment of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Build = Callable[[], nn.Module]
# Width, feed-forward width, layers, heads, key-value heads, vocabulary.
LLAMAS = {
    "10M": (256, 768, 8, 4, 4, 12_000),
    "1.24B": (2048, 8192, 16, 32, 8, 128_256),
    "70B": (8192, 28_672, 80, 64, 8, 128_256),
    "405B": (16_384, 53_248, 126, 128, 8, 128_256),
}


def llama_config(size: str, layers: int | None = None) -> Any:
    import transformers

    width, inner, depth, heads, key_heads, vocabulary = LLAMAS[size]
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=width <= 2048,
    )


def llama(size: str, layers: int | None = None) -> Build:
    import transformers

    return functools.partial(transformers.LlamaForCausalLM, llama_config(size, layers))


def experts(layers: int = 53) -> Build:
    """DeepSeek-V3's sizes, with a module for each of 256 experts: 41,000 tensors."""
    config = llama_config("70B", layers)
    config.hidden_size, config.intermediate_size, config.head_dim = 7168, 2048, 112
    return functools.partial(_experts_class(), config)


def _experts_class() -> type[nn.Module]:
    import transformers
    from transformers.models.llama.modeling_llama import LlamaMLP

    class Experts(transformers.LlamaForCausalLM):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            for layer in self.model.layers:
                layer.mlp = nn.ModuleList(LlamaMLP(config) for _ in range(256))
            self.post_init()

    return Experts


def mixtral() -> Build:
    import transformers

    return functools.partial(transformers.MixtralForCausalLM, transformers.MixtralConfig())


def flux() -> Build:
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel


def modernbert() -> Build:
    import transformers

    return functools.partial(transformers.ModernBertForMaskedLM, transformers.ModernBertConfig())


def truncated(count: int, width: int) -> Build:
    """Square weights from `trunc_normal_` at three standard deviations, and from nothing else."""

    def build() -> nn.Module:
        model = nn.Sequential(*(nn.Linear(width, width, False, "meta") for _ in range(count)))
        for layer in model:
            layer.weight = nn.Parameter(torch.empty(width, width))
            nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.06, b=0.06)
        return model

    return build


def titan(initialized: bool = False) -> Build:
    """torchtitan's Llama-8B, whose constructor leaves the real initialisation to a method."""
    from torchtitan.models.llama3 import model_registry

    config = model_registry("8B").model

    def build() -> nn.Module:
        model = config.build()
        if initialized:
            with torch.no_grad():
                model.init_weights()
        return model

    return build
