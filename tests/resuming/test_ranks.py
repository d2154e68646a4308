"""What takes several ranks, on a model of three layers."""

import functools
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

import paraminit
from paraminit.weights.files import FileTensor
from tests.ranks import run_cases, run_ranks
from tests.resuming.common import Factored, assert_refused, layers, snapshot, started, train
from tests.zero import quick_deepspeed, zero_config


def under_fsdp2(make=optim.AdamW, seed=0):
    model = fully_shard(layers(seed))
    return model, make(model.parameters())


def under_fsdp1(make=optim.AdamW, seed=0, **options):
    model = FullyShardedDataParallel(layers(seed), device_id=torch.device("cpu"), **options)
    return model, make(model.parameters())


def under_zero(config, make=optim.AdamW, seed=0, scheduler=None):
    model = layers(seed)
    return quick_deepspeed().initialize(
        model=model, config=config, optimizer=make(model.parameters()), lr_scheduler=scheduler
    )[:2]


def saved(folder, model, optimizer):
    train(model, optimizer)
    paraminit.save(model, folder, optimizer=optimizer)
    return model, optimizer


def assert_goes_on(folder, model, optimizer, expected):
    paraminit.load(model, folder, optimizer=optimizer)
    assert torch.equal(train(model, optimizer), expected)


def each_rank_reads_only_its_part(root):
    engine, optimizer = under_zero(zero_config(3))
    train(engine, optimizer)
    engine.save_checkpoint(root)
    (model, optimizer), counts, read = under_fsdp2(), Counter(), FileTensor.read

    def counted(self, region, out):
        counts["elements"] += out.numel()
        read(self, region, out)

    with pytest.MonkeyPatch.context() as patch:
        # The samples by which a checkpoint is known would be most of so small a model.
        patch.setattr("paraminit.weights.identity.SAMPLE", 0)
        patch.setattr(FileTensor, "read", counted)
        paraminit.load(model, root, optimizer=optimizer)
    own = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert counts["elements"] == 3 * own + 1  # the weights, two moments, and the step


def other_state_moves_only_within_its_layout(root):
    layouts = {
        "fsdp2": functools.partial(under_fsdp2, Factored),
        "fsdp1": functools.partial(under_fsdp1, Factored, use_orig_params=True),
        "flat": functools.partial(under_fsdp1, optim.Adafactor),
        "zero": functools.partial(under_zero, zero_config(2), Factored),
    }
    for name, start in layouts.items():
        expected = train(*saved(root / name, *start()))
        assert_goes_on(root / name, *start(seed=1), expected)
    expected = snapshot(*saved(root / "fsdp2", *under_fsdp2(Factored)))
    model, optimizer = under_fsdp2(Factored, seed=1)
    paraminit.load(model, root / "fsdp2", optimizer=optimizer)
    assert snapshot(model, optimizer) == expected
    refusal = "state for 0.weight, .* is not one number for each element"
    assert_refused(*started(Factored), root / "fsdp2", refusal)
    assert_refused(*started(optim.Adafactor), root / "flat", refusal)
    assert_refused(*layouts["fsdp2"](), root / "zero", refusal)
    saved(root / "whole", *started(Factored))
    assert_refused(*layouts["fsdp2"](), root / "whole", refusal)
    engine, optimizer = layouts["zero"]()
    train(engine, optimizer)
    engine.save_checkpoint(root / "stock")
    assert_refused(*started(Factored), root / "stock", refusal)


def a_problem_on_one_rank_stops_all(root):
    model, optimizer = saved(root / "0", *under_fsdp2())
    saved(root / "1", model, optimizer)
    saved(root / "other seed", *under_fsdp2(seed=1))
    is_first, errors = dist.get_rank() == 0, (RuntimeError, FileNotFoundError)
    assert_refused(model, optimizer, root / ("0" if is_first else "none"), "no such file", errors)
    for other in ("1", "other seed"):
        folder = root / ("0" if is_first else other)
        assert_refused(model, optimizer, folder, "different checkpoints", errors)
    with pytest.raises(paraminit.RankMismatchError, match="optimizer is given on rank 0"):
        paraminit.save(model, root / "0", optimizer=optimizer if is_first else None)
    optimizer.param_groups[0]["lr"] = dist.get_rank()
    with pytest.raises(paraminit.RankMismatchError, match="scheduler on every rank"):
        paraminit.save(model, root / "0", optimizer=optimizer)


def fsdp1_does_not_keep_the_weights_that_an_evaluation_gathered(root):
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
        for use_orig_params in (True, False):
            options = {"sharding_strategy": ShardingStrategy[strategy]}
            start = functools.partial(under_fsdp1, use_orig_params=use_orig_params, **options)
            expected = train(*saved(root, *start()))
            model, optimizer = start(seed=1)
            model(torch.ones(1, 5))
            assert_goes_on(root, model, optimizer, expected)


def deepspeed_keeps_its_loss_scale_scheduler_and_counts(root):
    def start(stage, seed=0):
        scaling = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}
        schedule = functools.partial(optim.lr_scheduler.MultiStepLR, milestones=[1, 6])
        return under_zero(zero_config(stage) | {"fp16": scaling}, seed=seed, scheduler=schedule)

    def progress(engine):
        scale = engine.optimizer.loss_scale if engine.zero_optimization() else None
        scale = scale or engine.optimizer.loss_scale_config.cur_scale
        return scale, engine.global_steps, engine.get_lr(), engine.lr_scheduler.state_dict()

    quick_deepspeed().get_accelerator().is_fp16_supported = lambda: True  # on any CPU
    for before, after in ((2, 3), (0, 1), (3, 0)):
        engine, optimizer = start(before)
        train(engine, optimizer, 5)
        assert progress(engine)[:2] == (64, 5)
        engine.save_checkpoint(root / f"stock-{before}")
        paraminit.save(engine, root / f"ours-{before}", optimizer=optimizer)
        for how in ("stock", "ours"):
            new, optimizer = start(after, seed=1)
            paraminit.load(new, root / f"{how}-{before}", optimizer=optimizer)
            assert progress(new) == progress(engine)
    model, optimizer = started()
    with pytest.warns(UserWarning, match="of ZeRO-3 on 2 ranks has no place here"):
        paraminit.load(model, root / "stock-3", optimizer=optimizer)


def every_arrangement_of_deepspeed_gives_the_same_state(root):
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer

    def fused(seed=0):
        """At stage 0 an engine puts this around FusedAdam, which takes a minute to compile."""
        engine, _ = under_zero(zero_config(0, "bf16"), seed=seed)
        inner = engine.basic_optimizer = optim.AdamW(engine.parameters())
        engine.optimizer = FP16_Optimizer(inner, engine, low_precision_dtype=torch.bfloat16)
        return engine, engine.optimizer

    configs = [
        zero_config(1, "bf16") | {"data_types": {"grad_accum_dtype": "fp32"}},
        zero_config(2, "bf16", round_robin_gradients=True),
        zero_config(2, "bf16", parameter_alignment=True),
        zero_config(2, "bf16", elastic_checkpoint=True),
    ]
    expected = snapshot(*saved(root / "plain", *started()))
    for number, start in enumerate([fused, *(functools.partial(under_zero, c) for c in configs)]):
        engine, optimizer = start(seed=1)
        paraminit.load(engine, root / "plain", optimizer=optimizer)
        engine.save_checkpoint(root / f"stock-{number}")
        paraminit.save(engine, root / f"ours-{number}", optimizer=optimizer)
        for how in ("stock", "ours"):
            model, optimizer = started(seed=2, steps=0)
            paraminit.load(model, root / f"{how}-{number}", optimizer=optimizer)
            assert snapshot(model, optimizer) == expected, (how, number)
    with pytest.raises(ValueError, match="pass the engine as the model"):
        paraminit.save(engine.module, root / "module", optimizer=engine.optimizer)


def a_flat_tensor_takes_only_parameters_of_one_step(root):
    model, optimizer = started(steps=0)
    train(model[:2], optimizer)
    paraminit.save(model, root / "unused", optimizer=optimizer)
    engine, wrapper = under_zero(zero_config(3))
    with pytest.warns(UserWarning, match="2.weight, 2.bias never had a gradient"):
        paraminit.load(engine, root / "unused", optimizer=wrapper)
    saved(root / "late", model, optimizer)
    with pytest.raises(paraminit.WeightsError, match=r"2\.weight and 0\.weight differ in 'step'"):
        paraminit.load(engine, root / "late", optimizer=wrapper)


def pipeline_stages_each_have_their_own_parameters(root):
    def stage(seed):
        model = nn.Sequential()
        model.add_module(str(dist.get_rank()), layers(seed)[dist.get_rank()])
        return model, optim.AdamW(model.parameters())

    expected, (model, optimizer) = snapshot(*saved(root, *stage(0))), stage(1)
    paraminit.load(model, root, optimizer=optimizer, strict=False)
    assert snapshot(model, optimizer) == expected


def to_cpu_adam_and_back(root):
    for stage in (2, 3):
        config = zero_config(stage, offload_optimizer={"device": "cpu"})
        make = quick_deepspeed().ops.adam.DeepSpeedCPUAdam
        expected = train(*saved(root / "torch", *started()))
        engine, wrapper = under_zero(config, make, seed=1)
        paraminit.load(engine, root / "torch", optimizer=wrapper)
        torch.testing.assert_close(train(engine, wrapper), expected)
        engine.save_checkpoint(root / f"stock-{stage}")
        paraminit.save(engine, root / f"ours-{stage}", optimizer=wrapper)
        expected = train(engine, wrapper)
        for how in ("stock", "ours"):
            model, optimizer = under_fsdp2(seed=2)
            paraminit.load(model, root / f"{how}-{stage}", optimizer=optimizer)
            torch.testing.assert_close(train(model, optimizer), expected)


@pytest.mark.slow
def test_deepspeed_s_adam_and_torch_s_take_each_other_s_state(tmp_path):
    run_ranks(2, to_cpu_adam_and_back, tmp_path)


CASES = [
    each_rank_reads_only_its_part,
    other_state_moves_only_within_its_layout,
    a_problem_on_one_rank_stops_all,
    fsdp1_does_not_keep_the_weights_that_an_evaluation_gathered,
    deepspeed_keeps_its_loss_scale_scheduler_and_counts,
    every_arrangement_of_deepspeed_gives_the_same_state,
    a_flat_tensor_takes_only_parameters_of_one_step,
    pipeline_stages_each_have_their_own_parameters,
]


def cases(root):
    return {case.__name__: functools.partial(case, root / case.__name__) for case in CASES}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_cases(2, cases, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_two_ranks(name, outcomes):
    assert outcomes[name] is None, outcomes[name]
