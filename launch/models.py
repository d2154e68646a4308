"""What train.py knows of transformers: configs, construction and tensor parallelism."""

import sys

import torch
from safetensors import SafetensorError
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMAS = {
    "tiny": (256, 32, 64, 2, 4, 2),
    "100m": (256, 768, 2048, 14, 12, 12),
    "1b": (32000, 2048, 5632, 22, 32, 4),
    "8b": (128256, 4096, 14336, 32, 32, 8),
}
STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


def load_config(name: str) -> PreTrainedConfig:
    if name in LLAMAS:
        return LlamaConfig(**dict(zip(SIZES, LLAMAS[name], strict=True)))
    try:
        return AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"{name} gives no transformers config. Pass --model with a config file, a folder, a "
            f"Hub id or one of {', '.join(LLAMAS)}.\n{error}"
        )


def construct(
    config: PreTrainedConfig,
    lora: int | None = None,
    pretrained: str | None = None,
    strict: bool = False,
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


def _from_pretrained(name: str, strict: bool) -> PreTrainedModel:
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        sys.exit(f"Cannot load {name}: {error}")
    if strict and (unmatched := sorted({*found["missing_keys"], *found["unexpected_keys"]})):
        sys.exit(
            f"Only one of {name} and its model has {', '.join(unmatched[:5])}. To train it "
            "anyway, set materialize.strict to false."
        )
    return model


def count_parameters(config: PreTrainedConfig, lora: int | None) -> int:
    with torch.device("meta"):
        return construct(config, lora).num_parameters()


def split_for_tensor_parallel(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Split attention and MLPs by the plan that the model's config carries."""
    config = model.config
    plan = config.base_model_tp_plan or {}
    if not plan or not set(plan.values()) <= set(STYLES):
        sys.exit(f"{config.model_type} has no plan of row and column splits. Use another --engine.")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % mesh.size():
        sys.exit(f"--tp {mesh.size()} does not divide the model's {heads} key-value heads.")
    parallelize_module(model.base_model, mesh, {key: STYLES[plan[key]]() for key in plan})
