import json
import pickle

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import paraminit
from paraminit import Config, ConfigError, InitContext, plan
from paraminit.planner.advice import least
from tests.oracle import assert_same, lazily, llama, plainly
from tests.zero import zero_config

WIDTH, DEPTH = 64, 6
BATCH = torch.zeros(512, WIDTH)


def stack(width=WIDTH):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(DEPTH)))


def mostly_frozen():
    model = stack().requires_grad_(False)
    model[0][0].bias.requires_grad_(True)
    return model


def peak(model, config=None, world_size=4, **options):
    return plan(model, config, world_size=world_size, **options).per_rank_bytes["peak"]


def test_the_default_is_fsdp2_fp32_and_adamw_without_activations():
    result = plan(stack, world_size=4)
    shard = sum(p.numel() for p in stack().parameters())  # 4 bytes over 4 ranks
    sizes = result.per_rank_bytes
    assert (result.engine, result.parameter_count, result.fits) == ("fsdp2", shard, None)
    assert (sizes["parameters"], sizes["gradients"], sizes["optimizer"]) == (
        shard,
        shard,
        2 * shard,
    )
    assert sizes["activations"] is None and sizes["peak"] > 4 * shard
    assert "Activations are left out" in str(result)


@given(rows=st.integers(1, 50), columns=st.integers(1, 9), ranks=st.integers(1, 70))
def test_shards_are_as_large_as_the_first_chunk(rows, columns, ranks):
    model = nn.Linear(columns, rows, bias=False, device="meta")
    engines = plan(model, world_size=ranks).engines
    assert engines["fsdp2"]["parameters"] == model.weight.chunk(ranks)[0].nbytes
    assert engines["zero3"]["parameters"] == model.weight.flatten().chunk(ranks)[0].nbytes
    assert engines["ddp"]["parameters"] == model.weight.nbytes


def test_lazy_meta_and_real_models_plan_alike():
    with torch.device("meta"):
        meta = stack()
    plans = [plan(m, world_size=3, example_inputs=BATCH) for m in (lazily(stack), meta, stack())]
    assert plans[0] == plans[1] == plans[2]


def test_activations_are_what_the_checkpoint_policy_predicts():
    config = {"checkpointing": {"target": "none"}}
    policy = paraminit.apply_block_checkpointing(stack(), "none", example_inputs=BATCH)
    sizes = plan(stack, config, world_size=2, example_inputs=BATCH).per_rank_bytes
    assert sizes["activations"] == policy.activation_bytes


@pytest.mark.parametrize("make", [lazily, plainly])
def test_the_model_the_generator_and_the_process_group_are_left_alone(make):
    def build():
        model = llama(attention_dropout=0.1).requires_grad_(False)
        model.model.norm.requires_grad_(True)
        return model

    model, state = make(build), torch.get_rng_state()
    before = {name: (type(m), set(vars(m))) for name, m in model.named_modules()}
    config = {"storage": True, "checkpointing": True, "norms": {"low_precision": True}}
    tokens = torch.zeros(2, 8, dtype=torch.long)
    plan(model, config, world_size=8, example_inputs={"input_ids": tokens, "labels": tokens})
    plan(build, world_size=8)
    assert torch.equal(torch.get_rng_state(), state) and not dist.is_initialized()
    assert before == {name: (type(m), set(vars(m))) for name, m in model.named_modules()}
    assert paraminit.is_lazy(model) == (make is lazily)
    paraminit.materialize(model)
    assert_same(model, plainly(build))


def test_a_model_of_terabytes_is_planned_with_its_storage():
    def build():
        return stack(2**17).requires_grad_(False)

    sizes = plan(build, {"storage": {"dtype": "fp8"}}, world_size=1024).per_rank_bytes
    assert sizes["parameters"] == pytest.approx(DEPTH * 8 * 2**34 / 1024, rel=1e-3)
    assert sizes["gradients"] == sizes["optimizer"] == 0


def test_a_job_fits_up_to_the_last_byte():
    needed = peak(stack)
    assert plan(stack, world_size=4, memory=needed).fits is True
    assert plan(stack, world_size=4, memory=needed).suggestion is None
    assert plan(stack, world_size=4, memory=needed - 1).fits is False


def suggested(build, memory, config=None, **options):
    """The suggestion, once it has been seen to fit after a trip through JSON."""
    result = plan(build, config, world_size=4, memory=memory, **options)
    data = json.loads(json.dumps(result.to_dict()))["suggestion"]
    assert peak(build, data["config"], data["world_size"], **options) == data["peak"] <= memory
    assert json.dumps(data["config"])[1:] in str(result)
    return result.suggestion


def test_selective_checkpointing_is_suggested_before_any_matmul_is_repeated():
    memory = peak(stack, example_inputs=BATCH) - 1
    assert suggested(stack, memory, example_inputs=BATCH).config.checkpointing.mode == "selective"


def test_the_fewest_blocks_that_fit_are_suggested_as_a_config_that_prepare_takes():
    memory = peak(stack, {"checkpointing": {"target": 4}}, example_inputs=BATCH)
    suggestion = suggested(stack, memory, example_inputs=BATCH)
    assert (suggestion.config.checkpointing.target, suggestion.world_size) == ("first-4", 4)
    model = paraminit.prepare(lazily(stack), suggestion.config.replace(sharding={"engine": "none"}))
    assert_same(model, plainly(stack))


def test_fp8_storage_is_suggested_for_frozen_weights_only():
    suggestion = suggested(mostly_frozen, peak(mostly_frozen) // 2)
    assert (suggestion.config.storage.dtype, suggestion.world_size) == (torch.float8_e4m3fn, 4)
    assert suggested(stack, peak(stack) - 1).config.storage is None


def test_more_ranks_come_last_and_are_no_more_than_needed():
    memory = peak(stack, world_size=16)
    suggestion = suggested(stack, memory)
    assert suggestion.config == Config() and 4 < suggestion.world_size <= 16
    assert peak(stack, world_size=suggestion.world_size - 1) > memory


@pytest.mark.parametrize(
    ("sharding", "change"),
    [
        ({"engine": "ddp"}, "shard with FSDP2"),
        ({"deepspeed": zero_config(1)}, "use ZeRO stage 3"),
        ({"replicas": 2}, "shard over all ranks and reshard after forward"),
    ],
)
def test_replicated_state_is_sharded_before_anything_else(sharding, change):
    config = Config.load({"sharding": sharding})
    written = config.to_dict()
    assert suggested(stack, peak(stack, config) - 1, config).changes == (change,)
    assert config.to_dict() == written and config == Config.load({"sharding": sharding})


def test_nothing_is_suggested_when_one_block_is_too_large():
    result = plan(stack, world_size=4, memory="100KB")
    assert result.suggestion is None and "smaller blocks" in str(result)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.data())
def test_the_search_finds_the_first_number_that_fits(drops, data):
    peaks = [1 + sum(drops), *(sum(drops[n + 1 :]) for n in range(len(drops)))]
    memory = data.draw(st.integers(0, peaks[0] - 1))
    found = least(lambda n: peaks[n] - memory, 0, peaks[0] - memory, len(drops))
    assert found == next(n for n, size in enumerate(peaks) if size <= memory)


def test_the_optimizer_and_the_device_change_the_state_and_its_temporaries():
    def sizes(**options):
        return plan(stack, {"sharding": {"engine": "none"}}, world_size=1, **options).per_rank_bytes

    whole = sizes()["parameters"]
    assert sizes(optimizer="sgd")["peak"] == 2 * whole
    assert sizes(optimizer="sgd-momentum")["peak"] == 3 * whole
    assert sizes(optimizer="adamw-fused", device="cuda")["peak"] == 4 * whole
    assert 4 * whole < sizes(device="cpu")["peak"] < sizes(device="cuda")["peak"] == 5 * whole


def test_offloaded_state_is_not_in_a_gpus_peak():
    def result(**options):
        config = {"sharding": {"deepspeed": zero_config(3, **options)}}
        return plan(stack, config, world_size=2, device="cuda")

    offloaded = result(offload_optimizer={"device": "cpu"})
    assert offloaded.per_rank_bytes["peak"] < result().per_rank_bytes["peak"] * 0.7
    assert "host memory" in str(offloaded)


def test_a_forward_that_needs_values_says_what_to_do():
    class Picky(nn.Linear):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    with pytest.raises(ValueError, match="Leave out the example inputs"):
        plan(Picky(WIDTH, 2), world_size=2, example_inputs=BATCH)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"world_size": 0}, ValueError, "world_size=0"),
        ({"world_size": 2.5}, ValueError, "world_size=2.5"),
        ({"memory": "lots"}, ValueError, "not a size"),
        ({"optimizer": "adam"}, ValueError, "adamw"),
        ({"device": "gpu"}, ValueError, "cuda"),
        ({"config": {"sharding": {"replicas": 3}}}, ConfigError, "does not divide"),
        ({"model": "gpt2"}, TypeError, "a model or a function"),
        ({"model": dict}, TypeError, "not an nn.Module"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        plan(**{"model": stack, "world_size": 4} | options)


def test_planning_inside_a_block_is_refused():
    with pytest.raises(RuntimeError, match="after the block"), InitContext(lazy=True):
        plan(stack, world_size=2)


def test_a_pickled_plan_has_its_figures_and_not_the_model():
    model = lazily(lambda: stack(256))
    made = plan(model, world_size=6, example_inputs=torch.zeros(8, 256), device="cpu")
    pickled = pickle.dumps(made)
    assert paraminit.is_lazy(model) and len(pickled) < 10_000
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert loaded == made
    assert loaded._peak_at("fsdp2", 12) == made._peak_at("fsdp2", 12) is not None
