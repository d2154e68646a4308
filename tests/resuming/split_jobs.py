"""Jobs under DeepSpeed's own layouts on 4 ranks, and their whole state as DeepSpeed gives it.

The oracle uses nothing of paraminit. A model whose elements are their own positions is given to
DeepSpeed, and each rank's parameters then show which elements of the whole model it holds.
"""

import dataclasses
import functools
import os
import re
from itertools import chain
from unittest import mock

import torch
import torch.distributed as dist

from tests.engines import deepspeed_layouts as kit
from tests.engines.deepspeed_layouts import Layout
from tests.zero import quick_deepspeed

KINDS = ("master", "exp_avg", "exp_avg_sq")
SCHEDULER = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}
FLOAT16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}


def _with(name, **settings):
    return dataclasses.replace(kit.LAYOUTS[name], settings=settings)


def _moe(ep_size, seed=0):
    whole, model = kit.whole_moe(seed), kit.WithMoe(ep_size)
    model.load_state_dict(whole.state_dict(), strict=False)
    for number, expert in enumerate(model.experts):
        first = dist.get_rank() % ep_size * len(model.experts)
        expert.load_state_dict(whole.experts[first + number].state_dict())
    return model


def marked(seed=0):
    """The whole model, with the marks that Megatron's layers also set at a degree of 1."""
    model = kit.Gated(seed)
    cuts = {model.up.weight: (0, 2), model.up.bias: (0, 2), model.down.weight: (1, 1)}
    for parameter, (dim, stride) in cuts.items():
        parameter.tensor_model_parallel = True
        parameter.partition_dim, parameter.partition_stride = dim, stride
    return model


_EXPERTS = {"enabled": True, "use_grouped_mm": False}
LAYOUTS = kit.LAYOUTS | {
    "llama": _with("autotp"),
    "autotp_of_4": _with("autotp", tensor_parallel={"autotp_size": 4}),
    "mixtral": _with("autoep"),
    "autoep_of_4": _with("autoep", expert_parallel=_EXPERTS | {"autoep_size": 4}),
    "autoep_data_first": _with(
        "autoep",
        expert_parallel=_EXPERTS | {"autoep_size": 2},
        use_data_before_expert_parallelism=True,
    ),
    "moe_of_1": Layout(kit.whole_moe, own=functools.partial(_moe, 1)),
    "moe_of_4": Layout(kit.whole_moe, own=functools.partial(_moe, 4)),
    "stacked": Layout(kit.Stacked),
    "pipeline_of_1": Layout(kit.Stacked, own=functools.partial(kit.pipeline, stages=1)),
    "marked": Layout(marked),
}


def start(name, stage, precision=None, seed=0):
    """The precision "fused" is bfloat16 with each group in one tensor, as for FusedAdam."""
    accelerator, layout = quick_deepspeed().get_accelerator(), LAYOUTS[name]
    settings = layout.settings | {"scheduler": SCHEDULER}
    if precision == "fp16":
        settings["fp16"], accelerator.is_fp16_supported = FLOAT16, lambda: True
    layout = dataclasses.replace(layout, settings=settings)
    if precision != "fused":
        return _writing_whole_files(layout.start(stage, precision, seed=seed))
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW):
        return _writing_whole_files(layout.start(stage, "bf16", seed=seed))


def _writing_whole_files(engine):
    """With AutoEP and AutoTP, two ranks write each expert's file at once, which can corrupt it."""
    stock = engine.checkpoint_engine.save

    def save(state_dict, path):
        stock(state_dict, own := f"{path}.{dist.get_rank()}")
        os.replace(own, path)

    engine.checkpoint_engine.save = save
    return engine


def train(engine, steps):
    """Every rank takes the same batches, so all layouts take the same steps."""
    losses = []
    for _ in range(steps):
        tokens = kit.tokens_of(engine.global_steps).to(engine.device)
        if engine.pipeline_parallelism:
            loss = engine.train_batch(iter([(tokens, tokens)]))
        else:
            engine.backward(loss := kit.loss_of(engine, tokens))
            engine.step()
        losses.append(loss.item())
    return losses


def _numbered(model):
    start = 0
    for parameter in model.parameters():
        parameter.data = (
            torch.arange(start, start + parameter.numel()).view(parameter.shape).float()
        )
        start += parameter.numel()
    return model


@functools.cache
def positions(name):
    """For each of this rank's parameters, where its elements are in the flattened whole model.

    Call it before a job starts, since it may start an engine of its own.
    """
    layout = LAYOUTS[name]
    whole = _numbered(layout.plain())
    if layout.own is None and layout.settings:
        whole = layout.start(0, model=whole).module
    elif name == "mpu":
        whole.group = kit.shared_mpu().tensor
        whole._cut(whole.up.weight, 0, 2)
        whole._cut(whole.up.bias, 0, 2)
        whole._cut(whole.down.weight, 1, 1)
    return {key: value.detach().long().cpu() for key, value in whole.named_parameters()}


def _in_whole(name, engine):
    """`MoE` numbers the experts of each rank from 0."""
    if not (match := re.fullmatch(r"(.*deepspeed_experts\.)(\d+)(\..*)", name)):
        return name
    layer = engine.module.moe
    first = dist.get_rank() % layer.ep_size * layer.num_local_experts
    return f"{match[1]}{first + int(match[2])}{match[3]}"


def _own_values(engine, parameter):
    """The master weights and moments of one live parameter, gathered over ZeRO's partitions."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization() or hasattr(parameter, "_hp_mapping"):
        moments = (safe_get_full_optimizer_state(parameter, key) for key in KINDS[1:])
        return [safe_get_full_fp32_param(parameter), *moments]
    optimizer, master = engine.optimizer, parameter
    if hasattr(optimizer, "fp32_groups"):
        pairs = zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True)
        master = next(master for own, master in pairs if own is parameter)
    for own, flat in zip(
        getattr(optimizer, "fp16_groups", ()),
        getattr(optimizer, "fp32_groups_flat", ()),
        strict=False,
    ):
        if (at := next((n for n, each in enumerate(own) if each is parameter), None)) is not None:
            values = flat, *(optimizer.state[flat][key] for key in KINDS[1:])
            return [each.split([p.numel() for p in own])[at] for each in values]
    return [master, *(optimizer.state[master][key] for key in KINDS[1:])]


def whole_state(name, engine):
    """For each of `KINDS`, the whole model's trained tensors by name. A collective."""
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # `step` links only the first group
    own = [
        (positions(name)[_in_whole(key, engine)], _own_values(engine, parameter))
        for key, parameter in engine.module.named_parameters()
        if getattr(parameter, "ds_numel", parameter.numel()) and parameter.requires_grad
    ]
    own = [(at.flatten(), [each.detach().flatten().cpu() for each in values]) for at, values in own]
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
    shapes = {key: value.shape for key, value in LAYOUTS[name].plain().named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]
    flats = torch.full((len(KINDS), sum(sizes)), torch.nan)
    for at, values in (pair for of_rank in reversed(everyone) for pair in of_rank):
        flats[:, at] = torch.stack(values)
    return {
        kind: {
            key: part.view(shapes[key]) for key, part in zip(shapes, flat.split(sizes), strict=True)
        }
        for kind, flat in zip(KINDS, flats, strict=True)
    }


def assert_same_state(found, expected):
    for kind in KINDS:
        assert found[kind].keys() == expected[kind].keys()
        for key, tensor in expected[kind].items():
            assert torch.equal(found[kind][key], tensor), (kind, key)


def extras(engine):
    rates = {group["lr"] for group in engine.optimizer.param_groups}
    scale = getattr(engine.optimizer, "loss_scale", None) if engine.fp16_enabled() else None
    return engine.global_steps, engine.lr_scheduler.last_batch_iteration, rates, scale
