import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import paraminit
from paraminit import ConfigError, fingerprint, prepare
from paraminit.recipe import checks, layout
from tests.oracle import lazily, plainly
from tests.ranks import run_cases, run_ranks
from tests.recipe import layouts
from tests.recipe.layouts import Own, assert_trains_as, deepseek, llama, lora_llama, mixtral


def degrees(tp=1, ep=1, **others):
    return {"sharding": {"tensor_parallel": tp, "expert_parallel": ep, **others}}


def held_share(model, part):
    found = [p for name, p in model.named_parameters() if part in name]
    return sum(p.to_local().numel() for p in found) / sum(p.numel() for p in found)


def from_scratch_and_pretrained(build, config, part, folder):
    tp = config["sharding"]["tensor_parallel"]
    model, plain = prepare(lazily(build), config), plainly(build)
    assert held_share(model, part) == 1 / 4
    assert_trains_as(model, plain, tp)

    paraminit.save(model, folder / part / "trained")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(folder / part / "trained")
    assert fingerprint(plain) == fingerprint(model)

    model = prepare(lazily(lambda: load(folder / part / "trained")), config)
    assert_trains_as(model, plain, tp)
    paraminit.save(model, folder / part / "tuned")
    assert fingerprint(load(folder / part / "tuned")) == fingerprint(model)


def recipe(build, config, make=lazily, **plans):
    model = prepare(make(build), config, **plans)
    assert_trains_as(model, plainly(build), config["sharding"]["tensor_parallel"])


def seeded_apart():
    torch.manual_seed(7 + dist.get_rank())
    with paraminit.InitContext(lazy=True):
        model = mixtral()
    assert_trains_as(prepare(model, degrees(tp=2, ep=4)), plainly(mixtral), 2)


def split_first(shape, names, plan, tp=1, given=None, config=None):
    model, mesh = lazily(Own), init_device_mesh("cpu", shape, mesh_dim_names=names)
    parallelize_module(model, mesh[names[-1]] if names else mesh, plan())
    model = prepare(model, config or {}, mesh=given and init_device_mesh("cpu", given))
    assert_trains_as(model, plainly(Own), tp)


def split_by_transformers(folder):
    if dist.get_rank() == 0:
        plainly(mixtral).save_pretrained(folder / "plain")
    dist.barrier()
    load = functools.partial(transformers.MixtralForCausalLM.from_pretrained, folder / "plain")
    model = lazily(lambda: load(distributed_config={"tp_size": 2, "ep_size": 2}))
    budget = {"checkpointing": {"budget": "1MB"}}
    refused(model, budget, "give a target", example_inputs=torch.zeros(1, 4).long())
    assert_trains_as(prepare(model, {"checkpointing": True}), load(), 2)


def test_a_model_that_transformers_has_split_is_accepted(tmp_path):
    run_ranks(2, split_by_transformers, tmp_path)


def test_split_blocks_are_compiled_and_checkpointed():
    config = degrees(tp=2) | {"compile": {"backend": "aot_eager", "fullgraph": True}}
    run_ranks(2, recipe, llama, config | {"checkpointing": True})


def rescale_experts():
    model = prepare(lazily(mixtral), degrees(ep=2))
    experts = model.model.layers[0].mlp.experts
    with pytest.raises(RuntimeError, match="wrong scale"):
        experts.set_all_reduce_hook(lambda gradients: None)
    with pytest.raises(RuntimeError, match="wrong scale"):
        experts.set_gradient_divide_factor(2.0)
    assert_trains_as(model, plainly(mixtral))


def test_the_scale_of_experts_gradients_cannot_be_replaced():
    run_ranks(2, rescale_experts)


def state_of(model):
    return [(type(m), set(vars(m)), [*map(id, m.parameters())]) for m in model.modules()]


def refused(model, config, message, **options):
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        prepare(model, config, **options)
    assert state_of(model) == before


def doubtful_splits():
    model, mesh = lazily(Own), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    parallelize_module(model, mesh["b"], layouts.ep_plan())
    refused(model, {}, "may or may not share a batch")
    model = lazily(Own)
    parallelize_module(model, mesh["b"], layouts.tp_plan())
    refused(model, {}, "in mesh= too, though it is no stack", mesh=mesh)
    refused(model, degrees(tp=4), "sharding.tensor_parallel: The model is already split")
    refused(model, degrees(tp=2), "Leave out tp_plan=", tp_plan=layouts.tp_plan())
    refused(lazily(llama), degrees(tp=2), "Leave mesh= out", mesh=mesh["a"])


def other_batches_within_a_split():
    model = prepare(lazily(llama), degrees(tp=2))
    with pytest.raises(paraminit.RankMismatchError, match="They share a batch"):
        layouts.train(model, dist.get_rank(), 4)


class Scaled(Own):
    """It has a parameter between a split layer and the one that joins the parts."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.down = nn.Sequential(nn.PReLU(), block.down)


def a_plan_that_lacks_a_style():
    plan = {"blocks.*.up": "colwise", "blocks.*.down.1": "rowwise"}
    with pytest.raises(paraminit.RankMismatchError, match=r"\(blocks.0.down.0.weight, blocks.1"):
        recipe(Scaled, degrees(tp=2), tp_plan=plan)
    plan["blocks.*.down.0"] = "replicated_with_grad_allreduce"
    recipe(Scaled, degrees(tp=2), tp_plan=plan)


def cases(folder):
    both, checkpointed = degrees(tp=2, ep=2), {"checkpointing": True, "norms": {"fast": True}}
    selective = {"checkpointing": {"mode": "selective"}}
    part = functools.partial
    return {
        "llama": part(from_scratch_and_pretrained, llama, degrees(tp=2), "q_proj", folder),
        "mixtral": part(from_scratch_and_pretrained, mixtral, degrees(ep=2), "experts", folder),
        "experts alone": part(recipe, mixtral, degrees(ep=4) | checkpointed),
        "replicas of experts": part(recipe, mixtral, degrees(ep=2, replicas=2)),
        "replicas of layers": part(recipe, llama, degrees(tp=2, replicas=2) | selective),
        "both": part(recipe, layouts.qwen3_moe, both | checkpointed),
        "wider experts": part(recipe, deepseek, degrees(tp=2, ep=4) | selective),
        "lora": part(recipe, lora_llama, degrees(tp=2)),
        "real model": part(recipe, llama, degrees(tp=2), plainly),
        "seeded apart": seeded_apart,
        "given layers": part(recipe, Own, degrees(tp=2), tp_plan=layouts.tp_plan()),
        "given experts": part(recipe, Own, degrees(ep=2), ep_plan=layouts.ep_plan()),
        "split layers": part(split_first, (2, 2), ("dp", "tp"), layouts.tp_plan, 2),
        "split as the key says": part(
            split_first, (2, 2), ("dp", "tp"), layouts.tp_plan, 2, config=degrees(tp=2)
        ),
        "split over all ranks": part(split_first, (4,), None, layouts.tp_plan, 4),
        "split experts": part(split_first, (2, 2), ("rest", "ep"), layouts.ep_plan),
        "split experts and a mesh": part(split_first, (4,), None, layouts.ep_plan, given=(4,)),
        "doubtful splits": doubtful_splits,
        "other batches within a split": other_batches_within_a_split,
        "a plan that lacks a style": a_plan_that_lacks_a_style,
    }


# These cases repeat another's layout with a different model or degree.
REPEATS = (
    *("mixtral", "experts alone", "replicas of experts", "wider experts", "given experts"),
    *("split layers", "split over all ranks", "split experts and a mesh"),
)


def some_cases(folder, are_repeats):
    return {name: case for name, case in cases(folder).items() if (name in REPEATS) == are_repeats}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return functools.cache(
        lambda are_repeats: run_cases(
            4, some_cases, tmp_path_factory.mktemp("layouts"), are_repeats
        )
    )


@pytest.mark.parametrize(
    "case",
    [*some_cases(None, False), *(pytest.param(name, marks=pytest.mark.slow) for name in REPEATS)],
)
def test_four_ranks_start_and_train_as_one_process(case, failures):
    error = failures(case in REPEATS)[case]
    assert error is None, error


def with_dora():
    return layouts.with_lora(llama(), use_dora=True)


def with_adapted_experts():
    return layouts.with_lora(mixtral(), target_modules=[], target_parameters=["down_proj"])


def with_a_tie():
    model = Own()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def uneven():
    return nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4))


REFUSED = [
    (llama, 8, degrees(tp=3), {}, r"3 does not divide the 8 rank.* would work: 1, 2\.$"),
    (llama, 8, degrees(tp=4), {}, r"2 key-value heads of model.layers.0.* would work: 1, 2\.$"),
    (lora_llama, 8, degrees(tp=4), {}, r"2 key-value heads .* would work: 1, 2\.$"),
    (deepseek, 8, degrees(tp=8), {}, r"the 4 heads .* would work: 1, 2, 4\.$"),
    (mixtral, 24, degrees(ep=3), {}, r"expert_parallel: 3 .* the 4 experts .* work: 1, 2, 4\.$"),
    (mixtral, 4, degrees(ep=4, replicas=2), {}, r"2 rank\(s\) of each replica.* work: 1, 2\.$"),
    (deepseek, 8, degrees(tp=4, ep=2), {}, r"not a multiple of .* would work: 1, 4\.$"),
    (llama, 2, degrees(ep=2), {}, "has no ep_plan"),
    (Own, 2, degrees(tp=2), {}, "has no tp_plan .* Pass tp_plan="),
    (Own, 2, degrees(tp=2), {"blocks.*.upp": "colwise"}, "matches nothing"),
    (Own, 2, degrees(tp=2), {"blocks.*.up": "colwize"}, "Did you mean 'colwise'"),
    (Own, 2, degrees(tp=2), {"blocks.*.up": ColwiseParallel}, "neither a ParallelStyle"),
    (Own, 2, degrees(tp=2), {"blocks.*": "colwise"}, "blocks.0 has no plain weight"),
    (uneven, 2, degrees(tp=2), {"0": ColwiseParallel()}, "7 outputs of 0"),
    (with_a_tie, 2, degrees(tp=2), {"blocks.0.up": "colwise"}, "are tied"),
    (with_dora, 2, degrees(tp=2), {}, "q_proj has an adapter that cannot be split"),
    (with_adapted_experts, 2, degrees(ep=2), {}, "experts has an adapter that cannot be split"),
    (lora_llama, 2, degrees(tp=2) | {"storage": True}, {}, "storage: Tensor parallelism"),
    (llama, 2, degrees(tp=2, engine="ddp"), {}, "It is for fsdp2"),
]


@pytest.mark.parametrize(("build", "ranks", "config", "plan", "message"), REFUSED)
def test_a_layout_that_cannot_work_is_refused_with_what_would(build, ranks, config, plan, message):
    with pytest.raises(ConfigError, match=message):
        config, plans = paraminit.Config.load(config), layout.Plans(plan or None)
        checks.check(lazily(build), config, plans=plans, world_size=ranks)
