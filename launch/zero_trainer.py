"""Steps under DeepSpeed, which is imported only if it is asked for."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jobs import Job


def load_zero_config(source: Path | str | dict[str, Any], options: Namespace) -> dict[str, Any]:
    """The config, with what the command line decides filled in where it is absent or "auto"."""
    import deepspeed
    import hjson

    # On the CPU, DeepSpeed would first spend most of a minute compiling an all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    path = "sharding.deepspeed" if isinstance(source, dict) else source
    try:
        text = (
            hjson.dumps(source) if isinstance(source, dict) else Path(path).read_text("utf-8-sig")
        )
        config = hjson.loads(text, object_pairs_hook=dict)
    except (OSError, hjson.HjsonDecodeError) as error:
        sys.exit(f"{path} is not a DeepSpeed config: {error}")
    for key in ("optimizer", "scheduler"):
        if key in config:
            sys.exit(f"Remove {key!r} from {path}: train.py takes it from --lr and --warmup.")
    for section, key, value, why in [
        (config.setdefault("bf16", {}), "enabled", options.bf16, "bf16 follows --bf16"),
        (config, "gradient_clipping", options.clip, "it follows --clip"),
        (config, "gradient_accumulation_steps", 1, "train.py steps on every batch"),
        (config, "train_batch_size", "auto", "it follows --batch-size"),
        (config, "train_micro_batch_size_per_gpu", "auto", "it follows --batch-size"),
    ]:
        if section.get(key, "auto") not in ("auto", value):
            sys.exit(f'{path} has "{key}": {section[key]}, but {why}. Make it "auto".')
        section[key] = value
    return config


class ZeroTrainer:
    def __init__(self, model: nn.Module, job: Job, options: Namespace) -> None:
        import deepspeed
        from deepspeed.moe.utils import configure_moe_param_groups, is_moe_param

        share = -(-options.batch_size // job.data_ranks)
        config = options.deepspeed | {"train_micro_batch_size_per_gpu": share}
        del config["train_batch_size"]  # DeepSpeed's check of it takes no account of AutoTP

        def make_optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
            """Called once AutoEP has made its experts, which need groups of their own."""
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            has_experts = any(map(is_moe_param, trainable))
            groups = configure_moe_param_groups(trainable) if has_experts else trainable
            return torch.optim.AdamW(groups, options.lr, fused=True)

        self.model, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer, config=config)
        self.optimizer = self.model.optimizer

    def step(self, tokens: torch.Tensor, weight: float) -> torch.Tensor:
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
        self.model.backward(loss)
        self.model.step()
        return loss
