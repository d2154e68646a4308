"""The start of a job under each of DeepSpeed's layouts, on 4 real ranks beside the stock job."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paraminit
from tests.engines.batched import on_ranks
from tests.engines.deepspeed_layouts import (
    LAYOUTS,
    WIDTH,
    WORLD_SIZE,
    causal_lm,
    cross_entropy,
    forget_groups,
    loss_of,
    tokens_of,
)
from tests.engines.deepspeed_starts import (
    WAYS,
    assert_only_the_share,
    assert_same,
    built_by,
    check_start,
    counting_fills,
    outcome_of,
)
from tests.engines.test_zero import shared_folder
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, zero_config

AUTOTP = LAYOUTS["autotp"]


def initialize(model, config, **options):
    forget_groups()
    return quick_deepspeed().initialize(model=model, config=copy.deepcopy(config), **options)[0]


def assert_as_stock(start, build, config, ways=WAYS):
    """`start(model)` gives an engine."""
    expected = outcome_of(start(build()))
    for way in ways:
        with counting_fills() as counts, built_by(way, build, config) as model:
            engine = start(model)
        assert_same(outcome_of(engine), expected)
        assert_only_the_share(counts, expected)


@on_ranks(WORLD_SIZE)
def test_a_rank_fills_its_slices_or_experts_and_trains_as_the_stock_job():
    check_start("autotp", 3, ["block"], precision="bf16", seeds_differ=True)
    with shared_folder() as folder:
        check_start("autoep", 3, ["enable"], folder=folder / "model")


@on_ranks(WORLD_SIZE)
def test_ranks_that_build_their_own_parts_keep_their_own_values():
    for name, stage in (("mpu", 1), ("mpu", 3)):
        check_start(name, stage, ["block"], seeds_differ=True)


@on_ranks(WORLD_SIZE)
def test_a_fill_that_fails_on_one_rank_stops_every_engine():
    for stage in (1, 3):
        forget_groups()
        model = paraminit.InitContext(deepspeed=AUTOTP.config(stage))(AUTOTP.plain)()
        failing = mock.patch("paraminit.rng.fill", side_effect=MemoryError("no room"))
        with failing if dist.get_rank() == 2 else contextlib.nullcontext():
            with pytest.raises(RuntimeError, match="no room"):
                initialize(model, AUTOTP.config(stage))


@on_ranks(WORLD_SIZE)
def test_under_enable_a_fill_that_fails_on_one_rank_stops_every_engine():
    next_id = quick_deepspeed().zero.Init.param_id
    for config in (zero_config(2), zero_config(3), zero_config(1) | {"my_offload": 1}):
        forget_groups()
        failing = mock.patch("paraminit.rng.fill", side_effect=MemoryError("no room"))
        with paraminit.enable():
            model = paraminit.InitContext(lazy=True)(AUTOTP.plain)()
            with failing if dist.get_rank() == 2 else contextlib.nullcontext():
                with pytest.raises(RuntimeError, match="no room"):
                    initialize(model, config)
        assert quick_deepspeed().zero.Init.param_id == next_id


@on_ranks(WORLD_SIZE)
def test_a_model_that_is_used_before_the_engine_starts_fills_itself():
    forget_groups()
    expected = AUTOTP.plain()
    model = paraminit.InitContext(deepspeed=AUTOTP.config(1))(AUTOTP.plain)()
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    assert all(map(paraminit.is_lazy, (model, twin, other)))
    for each in (model, twin) if dist.get_rank() == 1 else (twin,):
        assert torch.equal(loss_of(each, tokens_of(0)), loss_of(expected, tokens_of(0)))
    paraminit.materialize(other)
    assert paraminit.fingerprint(other) == paraminit.fingerprint(expected)
    found = outcome_of(AUTOTP.start(1, model=model))
    assert_same(found, outcome_of(AUTOTP.start(1, model=expected)))


@on_ranks(WORLD_SIZE)
def test_a_pipeline_of_ready_layers_fills_those_of_its_stage_only():
    def build():
        torch.manual_seed(0)
        layers = [nn.Embedding(50, WIDTH), *(nn.Linear(WIDTH, n) for n in (WIDTH, WIDTH, 50))]
        return quick_deepspeed().PipelineModule(layers, 2, loss_fn=cross_entropy)

    forget_groups()
    config = zero_config(1)
    assert_as_stock(
        lambda model: LAYOUTS["pipeline"].start(1, model=model), build, config, ["block"]
    )


@on_ranks(WORLD_SIZE)
def test_deepspeed_is_left_as_it_was_once_no_model_waits():
    engine_class = quick_deepspeed().DeepSpeedEngine
    gc.collect()
    before = dict(vars(engine_class))
    block = paraminit.InitContext(deepspeed=AUTOTP.config(1))
    AUTOTP.start(1, model=(started := block(AUTOTP.plain)()))
    assert vars(engine_class) == before and not paraminit.is_lazy(started)
    block(AUTOTP.plain)()
    gc.collect()
    assert vars(engine_class) == before


@on_ranks(WORLD_SIZE)
def test_an_unknown_key_is_refused_by_name_and_enable_fills_the_whole_model():
    forget_groups()
    experts = {"enabled": False, "experts_on_host": 2}
    config = AUTOTP.config(1) | {"expert_parallel": experts}
    for way in ("block", "prepare"):
        with pytest.raises(ValueError, match=r"sets expert_parallel\.experts_on_host"):
            built_by(way, AUTOTP.plain, config).__enter__()
    whole = sum(tensor.numel() for tensor in AUTOTP.plain().parameters())
    with counting_fills() as counts, built_by("enable", AUTOTP.plain, config) as model:
        initialize(model, config, optimizer=torch.optim.AdamW)
    assert sum(counts) >= whole


def with_ready_optimizers(name, stage):
    layout = LAYOUTS[name]
    config = layout.config(stage)
    adamw = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}

    def with_an_optimizer(model):
        return initialize(model, config, optimizer=torch.optim.AdamW(model.parameters(), 0.01))

    def with_parameters(model):
        return initialize(model, config | adamw, model_parameters=list(model.parameters()))

    assert_as_stock(with_an_optimizer, layout.plain, config)
    assert_as_stock(with_parameters, layout.plain, config, ["block"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stage"), [("autotp", 2), ("autoep", 0), ("autoep", 3)])
def test_optimizers_and_lists_of_parameters_may_be_made_before_the_engine(name, stage):
    run_ranks(WORLD_SIZE, with_ready_optimizers, name, stage)


def with_hooks_on_gradients():
    """Qwen3's norms over heads stay whole, and DeepSpeed sums their gradients in a hook."""

    def build():
        return causal_lm("qwen3", head_dim=6)

    for stage in (1, 3):
        assert_as_stock(lambda m, s=stage: AUTOTP.start(s, model=m), build, AUTOTP.config(stage))


def with_a_cut_embedding():
    """DeepSpeed makes a new embedding, whose draws move the generator."""
    rule = {"patterns": [r".*embed_tokens\.weight"], "partition_type": "row"}
    rules = {"use_default_specs": False, "layer_specs": [rule]}
    config = zero_config(1) | {"tensor_parallel": {"autotp_size": 2, "partition_config": rules}}
    found = []
    for block in (contextlib.nullcontext(), paraminit.InitContext(deepspeed=config)):
        with block:
            model = AUTOTP.plain()
        initialize(model, config, optimizer=torch.optim.AdamW)
        found.append((model.state_dict(), torch.get_rng_state()))
    assert model.model.embed_tokens.weight.shape[1] == WIDTH // 2
    torch.testing.assert_close(*found, rtol=0, atol=0)


def with_values_that_must_be_sent():
    def build():
        model = AUTOTP.plain()
        with torch.no_grad():
            model.model.norm.weight.add_(dist.get_rank())
            nn.init.orthogonal_(model.model.layers[0].self_attn.k_proj.weight)
        return model

    for stage in (1, 3):
        expected = outcome_of(AUTOTP.start(stage, model=build()))
        for way in WAYS:
            with built_by(way, build, AUTOTP.config(stage)) as model:
                assert_same(outcome_of(AUTOTP.start(stage, model=model)), expected)


def with_nothing_to_send():
    model = paraminit.InitContext(deepspeed=AUTOTP.config(3))(AUTOTP.plain)()
    with mock.patch.object(quick_deepspeed().comm, "broadcast", side_effect=AssertionError):
        AUTOTP.start(3, model=model)


def with_weights_for_prepare_and_materialize():
    config = AUTOTP.config(3)
    with shared_folder() as folder:
        (saved := AUTOTP.plain(seed=3)).save_pretrained(folder)
        dist.barrier()
        expected = outcome_of(AUTOTP.start(3, model=saved))
        with paraminit.InitContext(lazy=True):
            first, second = (type(saved)(AUTOTP.plain().config) for _ in range(2))
        recipe = {"sharding": {"deepspeed": config}, "materialize": {"weights": str(folder)}}
        with counting_fills() as counts:
            paraminit.prepare(first, recipe)
            paraminit.materialize(second, deepspeed=config, weights=folder)
        assert counts == []
        for model in (first, second):
            found = outcome_of(AUTOTP.start(3, model=model))
            assert_same(found._replace(stream=expected.stream), expected)


def with_offload_and_parameters_in_float32():
    offload = {"offload_param": {"device": "cpu"}}
    kept = {"data_types": {"keep_in_fp32_modules": ["router"]}}  # a name that AutoEP gives
    for name, config in (
        ("autotp", zero_config(3, "bf16", **offload) | AUTOTP.settings),
        ("autoep", LAYOUTS["autoep"].config(3, "bf16") | kept),
    ):
        found = []
        for block in (contextlib.nullcontext(), paraminit.InitContext(deepspeed=config)):
            with block:
                model = LAYOUTS[name].plain()
            found.append(outcome_of(initialize(model, config, optimizer=torch.optim.AdamW)))
        assert_same(*found)
    with pytest.raises(ValueError, match=r"keep_fp32 covers model\.norm\.weight"):
        block = paraminit.InitContext(deepspeed=AUTOTP.config(3, "bf16"), keep_fp32="model.norm")
        block(AUTOTP.plain)()


def with_tp_model_init():
    deepspeed, config = quick_deepspeed(), zero_config(1)

    def start(model):
        model = deepspeed.tp_model_init(model, tp_size=2, dtype=torch.float32)
        return initialize(model, config, optimizer=torch.optim.AdamW)

    model = paraminit.InitContext(deepspeed=config, lazy=True)(AUTOTP.plain)()
    with counting_fills() as counts:
        engine = start(model)
    assert engine.autotp_size() == 2
    assert_only_the_share(counts, outcome_of(engine))
    assert_as_stock(start, AUTOTP.plain, config)  # DeepSpeed remembers the degree


def with_a_block_under_enable():
    with paraminit.enable():
        for name, stage in (("autotp", 3), ("autoep", 2), ("mpu", 1)):
            layout = LAYOUTS[name]
            build = layout.own or layout.plain
            model = paraminit.InitContext(deepspeed=layout.config(stage))(build)(0)
            found = outcome_of(layout.start(stage, model=model))
            paraminit.disable()
            assert_same(found, outcome_of(layout.start(stage, model=build(0))))
            paraminit.enable()


def after_deepspeeds_start(job):
    forget_groups()
    job()


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        with_hooks_on_gradients,
        with_a_cut_embedding,
        with_values_that_must_be_sent,
        with_nothing_to_send,
        with_weights_for_prepare_and_materialize,
        with_offload_and_parameters_in_float32,
        with_tp_model_init,
        with_a_block_under_enable,
    ],
)
def test_a_job_starts_as_the_stock_job(job):
    run_ranks(WORLD_SIZE, after_deepspeeds_start, job)


def every_start(name, stage, folder):
    # Outside a block, the models add real noise to their vectors. If that differs by rank, the
    # vectors are filled whole to be sent, which is more than a stage 3 share of so small a model.
    check_start(name, stage, seeds_differ=stage in (1, 2))
    check_start(name, stage, folder=folder / "model", precision="bf16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stage"),
    [(name, stage) for name, layout in LAYOUTS.items() for stage in layout.stages],
)
def test_every_layout_starts_as_the_stock_job(name, stage, tmp_path):
    run_ranks(WORLD_SIZE, every_start, name, stage, tmp_path)
