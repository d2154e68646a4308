"""Start-up under DeepSpeed's AutoTP, from the first constructor to a running engine.

The engine has no optimizer, whose state would cost both methods the same.
"""

import contextlib

import transformers
from torch import nn

from benchmarks.models import Build
from benchmarks.zero3 import prepare
from paraminit import InitContext


def start(size: str, is_ours: bool) -> Build:
    import deepspeed

    config = prepare(size)
    settings = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2}}

    def work() -> nn.Module:
        with InitContext(deepspeed=settings) if is_ours else contextlib.nullcontext():
            model = transformers.AutoModelForCausalLM.from_config(config)
        return deepspeed.initialize(model=model, config=settings)[0]

    return work
