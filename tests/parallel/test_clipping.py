import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

import paraminit
from paraminit import clip_grad_norm_, prepare
from tests.engines import jobs
from tests.oracle import lazily, plainly
from tests.ranks import run_cases
from tests.recipe import layouts
from tests.zero import start_engine, zero_config

ORDERS = (2.0, 1.0, math.inf)
LIMIT = 0.01


def norms_of_steps(model, clip, share=0, shares=1):
    """Each norm depends on how the step before was clipped."""
    is_engine, norms = hasattr(model, "backward"), []
    optimizer = model if is_engine else torch.optim.SGD(model.parameters(), 10.0)
    for order in (*ORDERS, 2.0):
        tokens = torch.arange(28).view(4, 7).chunk(shares)[share]
        loss = model(tokens, labels=tokens).loss
        model.backward(loss) if is_engine else loss.backward()
        if len(norms) == len(ORDERS) and not is_engine:  # this leaves FSDP's root gathered
            with torch.no_grad():
                model(tokens, labels=tokens)
        norms.append(clip(model, LIMIT, order))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(norms)


def assert_clips_as_one_process(model, build=layouts.Own, tp=1):
    found = norms_of_steps(model, clip_grad_norm_, dist.get_rank() // tp, 4 // tp)
    stock = lambda model, *args: nn.utils.clip_grad_norm_(model.parameters(), *args)  # noqa: E731
    expected = norms_of_steps(plainly(build), stock)
    assert expected.min() > LIMIT
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def prepared(build=layouts.Own, **sharding):
    model = prepare(lazily(build), {"sharding": sharding})
    assert_clips_as_one_process(model, build, sharding.get("tensor_parallel", 1))


def under_fsdp1(**options):
    model = paraminit.shard_fsdp1(lazily(layouts.Own), **options)
    assert_clips_as_one_process(model)


def under_deepspeed(stage, **options):
    engine = start_engine(plainly(layouts.Own), zero_config(stage, **options), lr=10.0)
    assert_clips_as_one_process(engine)
    if stage:
        with pytest.raises(ValueError, match="Pass the engine"):
            clip_grad_norm_(engine.module, 1.0)


def while_deepspeed_accumulates():
    engine = start_engine(nn.Linear(4, 4), zero_config(2) | {"gradient_accumulation_steps": 2})
    engine.backward(engine(torch.ones(4)).sum())
    with pytest.raises(RuntimeError, match="still accumulating"):
        clip_grad_norm_(engine, 1.0)


def in_a_pipeline(name):
    mesh = jobs.mesh_of(**{name: 2, "dp": 2})
    stage = paraminit.shard(nn.Linear(3, 1, bias=False), mesh=mesh["dp"])  # one shard is empty
    stage(torch.full((3,), 1.0 + mesh[name].get_local_rank())).sum().backward()
    group = None if name == "pp" else mesh.get_group(name)
    assert clip_grad_norm_([stage], 1.0, 1, pipeline_group=group) == 3 + 6
    assert clip_grad_norm_(stage, 1.0, 1, pipeline_group=group) == pytest.approx(1)


def with_a_tie_across_stages():
    mesh, tokens = jobs.mesh_of(pp=2, dp=2), torch.arange(8)[None]
    whole, stages = plainly(jobs.llama), [plainly(jobs.llama), plainly(jobs.llama)]
    assert whole.lm_head.weight is whole.model.embed_tokens.weight
    whole(tokens, labels=tokens).loss.backward()
    gradients = {name: p.grad for name, p in whole.named_parameters(remove_duplicate=False)}
    expected = nn.utils.get_total_norm([p.grad for p in whole.parameters()])
    first, last = stages
    first.model.layers[1] = first.model.norm = first.lm_head = nn.Identity()
    last.model.layers[0] = last.model.embed_tokens = nn.Identity()
    for stage in stages:
        for name, parameter in stage.named_parameters():
            parameter.grad = gradients[name].clone()
    own, group = stages[mesh["pp"].get_local_rank()], mesh.get_group("pp")
    torch.testing.assert_close(clip_grad_norm_(own, math.inf, pipeline_group=group), expected)
    torch.testing.assert_close(clip_grad_norm_(stages, math.inf), expected)
    last.lm_head.weight.grad.mul_(2)  # the copies now train apart
    expected = nn.utils.get_total_norm([p.grad for stage in stages for p in stage.parameters()])
    torch.testing.assert_close(clip_grad_norm_(own, math.inf, pipeline_group=group), expected)


def with_a_nan_on_one_rank():
    model = paraminit.shard(nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    if dist.get_rank() == 2:
        model.bias.grad.to_local().fill_(math.nan)
    assert clip_grad_norm_(model, 1.0, math.inf).isnan()


def cases():
    return {
        "FSDP2": prepared,
        "HSDP": partial(prepared, replicas=2),
        "split": partial(prepared, layouts.qwen3_moe, tensor_parallel=2, expert_parallel=2),
        "DDP": partial(prepared, engine="ddp"),
        "FSDP1": partial(under_fsdp1, use_orig_params=True),
        "FSDP1, flat": partial(under_fsdp1, use_orig_params=False),
        "FSDP1, whole": partial(under_fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
        **{f"ZeRO-{stage}": partial(under_deepspeed, stage) for stage in range(4)},
        "ZeRO-2, offloaded": partial(under_deepspeed, 2, offload_optimizer={"device": "cpu"}),
        "DeepSpeed accumulates": while_deepspeed_accumulates,
        "a pipeline by name": partial(in_a_pipeline, "pp"),
        "a pipeline by group": partial(in_a_pipeline, "outer"),
        "a tie across stages": with_a_tie_across_stages,
        "NaN": with_a_nan_on_one_rank,
    }


@pytest.fixture(scope="module")
def failures():
    return run_cases(4, cases)


@pytest.mark.parametrize("case", cases())
def test_every_rank_gets_the_norm_and_the_step_of_one_process(case, failures):
    assert failures[case] is None, failures[case]


def test_small_gradients_are_left_alone():
    model = nn.Linear(4, 1, bias=False)
    assert clip_grad_norm_(model, 1.0) == 0
    model(torch.ones(4)).sum().backward()
    assert clip_grad_norm_(model, 5.0) == 2
    assert torch.equal(model.weight.grad, torch.ones(1, 4))


def test_float64_gradients_keep_their_range():
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    model.weight.grad = torch.full_like(model.weight, 1e39)
    assert clip_grad_norm_(model, 2.0).item() == 1e39
    assert model.weight.grad.item() == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Linear(1, 1).parameters(), 1.0), "the model itself"),
        ((nn.Linear(1, 1), -1.0), "would reverse"),
        ((nn.Linear(1, 1), 1.0, 0), "not a norm"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        clip_grad_norm_(*arguments)
