import gc

import pytest
import torch.distributed as dist

import paraminit
from tests.planner import measure
from tests.ranks import run_ranks


def assert_close(results):
    for name, (planned, measured) in measure.compare(results).items():
        peak = measured.pop("peak")
        assert planned["peak"] == pytest.approx(peak, rel=0.1), name
        # ZeRO 1 and 2 align their one flat tensor.
        assert {part: planned[part] for part in measured} == pytest.approx(measured, abs=16), name


@pytest.mark.parametrize(
    "model", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "vit"))]
)
def test_plans_match_real_ranks_under_fsdp2_and_zero3(model):
    cases = {name: case for name, case in measure.MAIN.items() if name.startswith(model)}
    results = run_ranks(2, measure.planned_and_measured, cases)
    assert len(measure.compare(results)) == 4
    assert_close(results)


@pytest.mark.slow
def test_plans_match_real_ranks_under_the_other_engines_and_precisions():
    assert_close(run_ranks(2, measure.planned_and_measured, measure.OTHERS))


def one_of_many(world_size, config):
    gc.freeze()
    dist.init_process_group("fake", rank=0, world_size=world_size)
    group, inputs = dist.group.WORLD, measure.batch_for(measure.llama, 1)
    planned = paraminit.plan(
        measure.llama, config, world_size=world_size, example_inputs=inputs, device="cpu"
    )
    assert dist.group.WORLD is group
    return planned.per_rank_bytes, measure.measure(measure.llama, config, 1)


@pytest.mark.parametrize(("world_size", "replicas"), [(1, 1), (64, 1), (16, 4)])
@pytest.mark.quick_cases("16-4")
def test_plans_match_fsdp2_on_the_fake_backend(world_size, replicas):
    config = {"checkpointing": True, "sharding": {"replicas": replicas}}
    [(planned, measured)] = run_ranks(1, one_of_many, world_size, config, backend=None)
    assert planned["peak"] == pytest.approx(measured.pop("peak"), rel=0.02)
    assert {part: planned[part] for part in measured} == measured
