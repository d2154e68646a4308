"""What train.py knows of transformers: configs and construction."""

import sys

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "tiny": ("llama", 256, 32, 64, 2, 4, 2),
    "100m": ("llama", 256, 768, 2048, 14, 12, 12),
    "1b": ("llama", 32000, 2048, 5632, 22, 32, 4),
    "8b": ("llama", 128256, 4096, 14336, 32, 32, 8),
    # Each token goes to 2 of 8 experts.
    "moe-tiny": ("mixtral", 256, 32, 64, 2, 4, 2),
    "moe-1b": ("mixtral", 32000, 1024, 2816, 14, 16, 4),
}


def load_config(name: str) -> PreTrainedConfig:
    if name in MODELS:
        kind, *sizes = MODELS[name]
        return AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)))
    try:
        return AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"{name} gives no transformers config. Pass --model with a config file, a folder, a "
            f"Hub id or one of {', '.join(MODELS)}.\n{error}"
        )


def construct(
    config: PreTrainedConfig,
    lora: int | None = None,
    pretrained: str | None = None,
    strict: bool | None = None,
) -> PreTrainedModel:
    """Stock transformers, in float32 whatever the config's checkpoint was saved in."""
    if pretrained:
        model = _from_pretrained(pretrained, strict).train()
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=lora, lora_alpha=lora, target_modules="all-linear")
    return get_peft_model(model, adapters)


def _from_pretrained(name: str, strict: bool | None) -> PreTrainedModel:
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        sys.exit(f"Cannot load {name}: {error}")
    unmatched = sorted({*found["missing_keys"], *found["unexpected_keys"]})
    if strict is None:  # as in `paraminit.load`, only heads may differ
        unmatched = [key for key in unmatched if key.startswith(f"{model.base_model_prefix}.")]
    if unmatched and strict is not False:
        sys.exit(
            f"Only one of {name} and its model has {', '.join(unmatched[:5])}. To train it "
            "anyway, set materialize.strict to false."
        )
    return model


def count_parameters(config: PreTrainedConfig, lora: int | None) -> int:
    with torch.device("meta"):
        return construct(config, lora).num_parameters()
