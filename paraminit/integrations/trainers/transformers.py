"""The wrappers that make transformers load and resize models lazily, and a step of `Trainer`."""

import functools
import os
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import frames, targets
from paraminit.engines.deepspeed.config import read_config
from paraminit.integrations.trainers import handover, loaders, resuming
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.integrations.trainers.zero3 import emulation
from paraminit.managed.laziness import is_lazy
from paraminit.weights.deferral.recovery import recover_folder

# With these options, transformers shards the model as it loads, and each rank reads only its part.
_SHARDED_AT_LOAD = ("distributed_config", "tp_plan", "tp_size", "device_mesh")


@around(targets.FROM_PRETRAINED)
def _from_pretrained(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Gives a lazy model."""
    from transformers.integrations import is_fsdp_enabled

    if any(kwargs.get(name) is not None for name in _SHARDED_AT_LOAD):
        return loaders.plainly(functools.partial(stock, *args, **kwargs))
    if kwargs.get("device_map") == "auto" and (device := _device_for_trl()):
        kwargs["device_map"] = {"": device}
    # With RAM-efficient loading, only a node's first rank would have initialised a new head. The
    # other ranks must therefore leave their generators unchanged.
    would_not_draw = is_fsdp_enabled() and int(os.environ.get("LOCAL_RANK", -1)) != 0
    with torch.random.fork_rng(devices=[], enabled=bool(would_not_draw)):
        return _load(stock, *args, **kwargs)


def _device_for_trl() -> torch.device | None:
    """Return this rank's device if TRL is loading a model under FSDP, or else None.

    Under FSDP, TRL asks for its reference model to be spread over all GPUs, and then shards it. The
    shards are the same wherever the model was, so the model may as well wait on this rank's GPU.
    """
    if not frames.is_trl_loading():
        return None
    from accelerate import PartialState

    state = PartialState()
    return state.device if state.distributed_type == "FSDP" else None


@around(targets.CACHED_FILES)
def _find_files(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Completes an interrupted save first. The auto classes read the config before any load."""
    arguments = named(stock, *args, **kwargs).arguments
    recover_folder(arguments["path_or_repo_id"], arguments)
    return stock(*args, **kwargs)


@around(targets.ONLY_RANK_0_LOADS)
def _only_rank_0_loads(stock: Stock) -> bool:
    """Has every rank record the whole model, also with RAM-efficient loading."""
    return not tape.is_recording() and stock()


@around(targets.FROM_CONFIG)
def _load(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a lazy model."""
    from transformers.integrations import deepspeed_config, is_deepspeed_zero3_enabled

    unchanged_call = functools.partial(stock, *args, **kwargs)
    if not is_deepspeed_zero3_enabled():
        return loaders.load(unchanged_call, kwargs, in_4_bits=unchanged_call)
    config = read_config(deepspeed_config())

    def call() -> Any:
        if not tape.is_recording():
            return stock(*args, **kwargs)
        # `zero.Init` gives parameters the config's dtype, whatever the call asks for.
        other_kwargs = {name: value for name, value in kwargs.items() if name != "torch_dtype"}
        return stock(*args, **other_kwargs | {"dtype": config.dtype()})

    # transformers builds a quantized model without `zero.Init`.
    result = loaders.load(call, kwargs, in_4_bits=unchanged_call)
    model = loaders.model_in(result)
    if is_lazy(model) and getattr(model, "hf_quantizer", None) is None:
        emulation.adopt(model, config)
    return result


@around(targets.RESIZE)
def _resize(stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Records the new rows. On a GPU, their statistics would read the old ones again and again."""
    # With `mean_resizing`, the new rows come from the mean and covariance of the old rows. Each of
    # those would read lazy embeddings anew, so embeddings that are bound to a GPU are filled first.
    arguments = named(stock, model, *args, **kwargs).arguments
    is_resized = arguments["new_num_tokens"] or arguments["pad_to_multiple_of"]
    if (
        is_resized
        and arguments["mean_resizing"]
        and is_lazy(model)
        and not emulation.is_adopted(model)
    ):
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]  # type: ignore[operator]
        if on_gpus := [end for end in ends if end is not None and _is_lazy_on_a_gpu(end)]:
            handover.fill_here(on_gpus, charge=model)
    return loaders.change(model, functools.partial(stock, model, *args, **kwargs))


def _is_lazy_on_a_gpu(module: nn.Module) -> bool:
    return any(is_lazy(parameter) and not parameter.is_cpu for parameter in module.parameters())


@around(targets.TRAINER_PREPARE)
def _prepare_for_training(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Logs the line once the trainer has cast the model, and loaded what it resumes from."""
    with handover.announcing_afterwards():
        return resuming.prepare_trainer(stock, *args, **kwargs)
