"""Build the models that the command line names, and example batches for them."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paraminit.converting.models import constructor, forget_dtype
from paraminit.weights.hub import is_model_id

_ONE_LABEL = ("ForSequenceClassification", "ForImageClassification")
_NO_BATCH = "Give --inputs package.module:function, a function that returns one rank's batch."


def transformers_builder(name: str) -> Callable[[], nn.Module]:
    """Return a function that builds the model of a folder, a config file or a Hub id.

    Only the config is read, and none of the repository's code is run.
    """
    if not (os.path.exists(name) or is_model_id(name)):
        raise FileNotFoundError(
            f"{name!r} is not a folder, a Hub id or of the form package.module:function."
        )
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise FileNotFoundError(f"The folder {name!r} has no config.json.")
    try:
        import transformers
    except ImportError:
        raise ImportError(f"Reading {name!r} needs `pip install transformers`.") from None
    repository, _, revision = (name, "", "") if os.path.exists(name) else name.partition("@")
    config = transformers.AutoConfig.from_pretrained(
        repository, revision=revision or None, trust_remote_code=False
    )
    saved_dtype = config.dtype
    forget_dtype(config)
    make: Callable[[], Any] = constructor(config)

    def build() -> nn.Module:
        model = make()
        # The planner needs the checkpoint's dtype to count the bytes that a rank reads.
        model.config.dtype = saved_dtype
        return model

    return build


def published_4_bits(model: nn.Module) -> str | None:
    """Return the value of `--quantize` if the model's config says that it was saved in 4 bits."""
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    if not isinstance(config, dict) or not config.get("load_in_4bit"):
        return None
    is_double = bool(config.get("bnb_4bit_use_double_quant"))
    suffix = "-double" if is_double else ""
    return config.get("bnb_4bit_quant_type", "fp4") + suffix


def with_lora(build: Callable[[], Any], rank: int, on_experts: bool) -> Callable[[], nn.Module]:
    """Return a builder that adds LoRA adapters to every linear layer but the head.

    PEFT counts a stack of experts as a linear layer too. Those are left out unless `on_experts`.
    """
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ImportError("--lora needs `pip install peft`.") from None

    def adapted() -> nn.Module:
        model = build()
        targets: str | list[str] = "all-linear"
        if not on_experts:
            head = getattr(model, "get_output_embeddings", lambda: None)()
            layers = (name for name, m in model.named_modules() if isinstance(m, nn.Linear))
            targets = [name for name in layers if model.get_submodule(name) is not head]
        return get_peft_model(model, LoraConfig(r=rank, target_modules=targets))

    return adapted


def example_batch(model: nn.Module, batch: int, seq: int | None) -> Any:
    """Return a training batch for a model of tokens, or for a transformers model of images."""
    inner: Any = next((m for m in model.modules() if hasattr(type(m), "main_input_name")), None)
    if inner is None:
        if not any(isinstance(module, nn.Embedding) for module in model.modules()):
            raise ValueError(f"{type(model).__name__} does not take tokens. {_NO_BATCH}")
        return _tokens(batch, seq)
    accepted = inspect.signature(inner.forward).parameters
    if inner.main_input_name == "input_ids":
        inputs: dict[str, Any] = {"input_ids": _tokens(batch, seq)}
    elif inner.main_input_name == "pixel_values" and hasattr(inner.config, "image_size"):
        size = inner.config.image_size
        shape = (
            batch,
            inner.config.num_channels,
            *((size, size) if isinstance(size, int) else size),
        )
        inputs = {"pixel_values": torch.empty((), dtype=inner.dtype).expand(shape)}
    else:
        raise ValueError(f"{type(inner).__name__} takes {inner.main_input_name}. {_NO_BATCH}")
    if "labels" in accepted and type(inner).__name__.endswith(_ONE_LABEL):
        inputs["labels"] = torch.zeros(batch, dtype=torch.long)
    elif "labels" in accepted and "input_ids" in inputs:
        inputs["labels"] = inputs["input_ids"]
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _tokens(batch, seq)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    return inputs


def _tokens(batch: int, seq: int | None) -> torch.Tensor:
    if seq is None:
        raise ValueError("A model of tokens needs --seq as well as --batch.")
    return torch.zeros((), dtype=torch.long).expand(batch, seq)
