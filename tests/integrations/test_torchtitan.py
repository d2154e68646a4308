"""torchtitan's models, started as docs/migrating.md shows. `make test-torchtitan` runs these."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import paraminit
from tests.ranks import PRELOAD, run_ranks

pytest.importorskip("torchtitan", reason="run `make test-torchtitan`")

from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims, parallel_dims, utils
from torchtitan.models import deepseek_v3, llama3, qwen3
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.trainer import Trainer

parallel_dims.device_type = "cpu"  # torchtitan takes "cuda" where there is no accelerator
PRELOAD[:] = ["torch._dynamo", __name__]
FAMILIES = {"llama3": llama3, "deepseek_v3": deepseek_v3, "qwen3": qwen3}
STEPS, BATCH, LENGTH = 3, 4, 8
TOKENS = torch.randint(2048, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))


def config_of(family, ranks_per_batch=1, **degrees):
    spec = FAMILIES[family].model_registry("debugmodel")
    del spec.model.layers[2:]
    for layer in spec.model.layers:  # FlexAttention has no backward pass on the CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    training = TrainingConfig(
        local_batch_size=BATCH // ranks_per_batch,
        seq_len=LENGTH,
        mixed_precision_param="float32",
        disable_cuda_graphs=True,
    )
    parallelism = ParallelismConfig(spmd_backend="partial_dtensor", **degrees)
    config = Trainer.Config(
        model_spec=spec, training=training, parallelism=parallelism, activation_checkpoint=None
    )
    utils.set_spmd_backend(parallelism.spmd_backend)
    spec.model.update_from_config(config=config)
    return config


def build(config):
    model = config.model_spec.model.build()
    with torch.no_grad():
        model.init_weights()
    return model


def loss_of(logits, labels):
    return cross_entropy_loss(logits, labels) / TOKENS.numel()


def train(parts, forward_and_backward):
    parameters = [parameter for part in parts for parameter in part.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, 0.1), []
    for _ in range(STEPS):
        losses.append(forward_and_backward())
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(losses, dtype=torch.float32)


def step_of(model, tokens):
    loss = loss_of(model(tokens), tokens)
    loss.backward()
    return loss.item()


def step_of_pipeline(schedule, is_first, is_last, tokens):
    losses = []
    last = {"target": tokens, "losses": losses} if is_last else {}
    schedule.step(*[tokens] * is_first, **last, return_outputs=False)
    return sum(loss.item() for loss in losses)


def names_in(model):
    listers = (model.named_parameters, model.named_buffers)
    return {name for lister in listers for name, _ in lister(remove_duplicate=False)}


def start_and_train(family, degrees):
    """The stage's fingerprint, and the losses of the whole batch."""
    split = degrees.get("tensor_parallel_degree", 1)
    replicas = dist.get_world_size() // split // degrees.get("pipeline_parallel_degree", 1)
    config = config_of(family, replicas, **degrees)
    spec, dims = config.model_spec, ParallelDims.from_config(config.parallelism, 4)
    options = {
        "parallel_dims": dims,
        "training": config.training,
        "parallelism": config.parallelism,
        "compile_config": config.compile,
        "ac_config": config.activation_checkpoint,
        "dump_folder": config.dump_folder,
    }
    tokens = TOKENS.chunk(replicas)[dist.get_rank() // split % replicas]

    torch.manual_seed(0)
    with paraminit.InitContext(lazy=True):
        model = build(config)
    if dims.pp_enabled:
        schedule, parts, is_first, is_last = spec.pipelining_fn(
            model,
            device=torch.device("cpu"),
            model_config=spec.model,
            parallelize_fn=spec.parallelize_fn,
            loss_fn=lambda logits, labels: (loss_of(logits, labels), {}),
            **options,
        )
    else:
        parts = [spec.parallelize_fn(model, **options)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for part in parts:
            assert not paraminit.materialize(part).notes

    (part,) = parts
    fingerprint = paraminit.fingerprint(part)
    for unit in (module for module in part.modules() if isinstance(module, FSDPModule)):
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    if spec.model.enable_weight_tying:
        assert part.lm_head.weight is part.tok_embeddings.weight
    if dims.pp_enabled:
        losses = train(parts, lambda: step_of_pipeline(schedule, is_first, is_last, tokens))
    else:
        losses = train(parts, lambda: step_of(part, tokens))
    dist.all_reduce(losses)
    return names_in(part), fingerprint, losses / split


def start_and_train_each(family, layouts):
    return [start_and_train(family, degrees) for degrees in layouts]


def only(model, names):
    """A module that has those of the model's tensors, under the same names."""
    part = nn.Module()
    for name in names:
        *path, key = name.split(".")
        owner, source = part, model.get_submodule(".".join(path))
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        tensor = getattr(source, key)
        setattr(owner, key, tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor))
    return part


TP, PP, EP = ({f"{kind}_parallel_degree": 2} for kind in ("tensor", "pipeline", "expert"))


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama3", [{}, TP, PP, PP | TP]),
        ("deepseek_v3", [{}, EP, EP | TP, EP | PP]),
        ("qwen3", [TP]),
    ],
)
def test_every_layout_holds_the_plain_model_and_trains_like_it(family, layouts):
    by_rank = run_ranks(4, start_and_train_each, family, layouts, timeout=600)
    torch.manual_seed(0)
    plain = build(config_of(family))
    for results in zip(*by_rank, strict=True):
        assert set().union(*(held for held, _, _ in results)) == names_in(plain)
        for held, fingerprint, _ in results:
            expected = plain if held == names_in(plain) else only(plain, held)
            assert fingerprint == paraminit.fingerprint(expected)
    losses = train([plain], lambda: step_of(plain, TOKENS))
    assert losses[-1] < losses[0]
    for _, _, found in by_rank[0]:
        torch.testing.assert_close(found, losses, rtol=2e-3, atol=0)  # experts compute in bfloat16
