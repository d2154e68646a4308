"""ZeRO-3 start-up, from the first constructor to filled partitions, against `zero.Init`."""

import logging

import transformers
from torch import nn
from transformers.integrations import HfDeepSpeedConfig

from benchmarks.models import Build, llama_config
from paraminit import InitContext

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def prepare(size: str) -> transformers.LlamaConfig:
    """DeepSpeed's start and transformers' imports are not timed, for either method."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # all-reduce only; slow to build
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed()
    assert transformers.AutoModelForCausalLM and transformers.LlamaForCausalLM
    return llama_config(size)


def zero_init(size: str) -> Build:
    """Through `from_config`, which enters `zero.Init` and then runs the model's own initialiser."""
    config = prepare(size)

    def work() -> nn.Module:
        alive = HfDeepSpeedConfig(CONFIG)  # transformers holds it by a weak reference
        model = transformers.AutoModelForCausalLM.from_config(config)
        assert alive.is_zero3() and all(hasattr(p, "ds_tensor") for p in model.parameters())
        return model

    return work


def ours(size: str) -> Build:
    config = prepare(size)
    return InitContext(deepspeed=CONFIG)(lambda: transformers.LlamaForCausalLM(config))
