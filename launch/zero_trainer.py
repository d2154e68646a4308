"""Steps and checkpoints under DeepSpeed, which is imported only if it is asked for."""

import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jobs import Job
from saves import Save

TAG, UNIVERSAL_TAG = "deepspeed", "universal"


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
    def __init__(self, model: nn.Module, job: Job, options: Namespace, save: Save | None) -> None:
        import deepspeed

        share = -(-options.batch_size // job.data_ranks)
        config = options.deepspeed | {
            "train_micro_batch_size_per_gpu": share,
            "train_batch_size": share * job.data_ranks,
        }
        tag = _tag_to_load(save, job) if save else None
        config["checkpoint"] = config.get("checkpoint", {}) | {
            "load_universal": tag == UNIVERSAL_TAG
        }
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable, options.lr, fused=True)
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.optimizer = self._engine.optimizer
        if save and self._engine.load_checkpoint(str(save.folder), tag)[0] is None:
            sys.exit(f"DeepSpeed could not load {save.folder}. Use the config that saved it.")

    def step(self, tokens: torch.Tensor, weight: float) -> torch.Tensor:
        loss = self._engine(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
        self._engine.backward(loss)
        self._engine.step()
        return loss

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), TAG)


def _tag_to_load(save: Save, job: Job) -> str:
    """A ZeRO checkpoint fits only the ranks that wrote it, until DeepSpeed's tool converts it."""
    if len(save.generators) == job.data_ranks:
        return TAG
    if (save.folder / "latest_universal").exists():  # the tool writes this last
        return UNIVERSAL_TAG
    source, target = (shlex.quote(os.fspath(save.folder / tag)) for tag in (TAG, UNIVERSAL_TAG))
    sys.exit(
        f"{save.folder} is partitioned for {len(save.generators)} rank(s), not {job.data_ranks}. "
        "Convert it, and start again:\n  python -m deepspeed.checkpoint.ds_to_universal "
        f"--inject_missing_state --input_folder {source} --output_folder {target}"
    )
