import json

import pytest
import torch
from torch import nn

from paraminit import ConfigError, plan
from paraminit.cli.commands import main
from tests.planner import on_gpus, zero_keys
from tests.planner.zero_keys import EP, FLOAT32_SUMS, HALF_STATE, MICROBATCHES, PRESET, TP
from tests.zero import zero_config

QUICK = ["autotp and autoep"]
NUMEL = 8 * 2**20


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in zero_keys.CASES],
)
def test_a_plan_is_within_a_tenth_of_what_stock_deepspeed_allocates(name):
    assert zero_keys.planned_over_measured(name) == pytest.approx(1, abs=0.1)


def layers():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8)))


def planned(stage, keys=None, build=layers, **zero):
    config = zero_config(stage, "bf16", stage3_max_reuse_distance=0, **zero) | (keys or {})
    return plan(build, config, world_size=8, device="cuda")


@pytest.mark.parametrize(
    ("stage", "keys", "zero", "part", "bytes_per_element"),
    [
        (3, {}, {}, "parameters", 2 / 8),
        (3, {}, {"zero_hpz_partition_size": 4}, "parameters", 2 / 8 + 2 / 4),
        (1, {}, {}, "gradients", 2),
        (1, FLOAT32_SUMS, {}, "gradients", 2 + 4),
        (2, FLOAT32_SUMS, {}, "gradients", 4 / 8),
        (3, FLOAT32_SUMS, {}, "gradients", 4 / 8),
        (2, MICROBATCHES, {}, "gradients", 2 * 2 / 8),
        (2, {}, {}, "optimizer", 12 / 8),
        (2, HALF_STATE, {}, "optimizer", 6 / 8),
        (3, HALF_STATE, {}, "optimizer", 4 / 8),  # the partitions are the master weights
        (3, {}, zero_keys.offload(0.25), "optimizer", 0.25 * 12 / 8),
    ],
)
def test_each_key_changes_its_part(stage, keys, zero, part, bytes_per_element):
    assert planned(stage, keys, **zero).per_rank_bytes[part] == bytes_per_element * NUMEL


def test_autotp_and_autoep_split_what_deepspeeds_rules_name():
    def saved(keys, build):
        whole, split = (planned(2, each, build).per_rank_bytes["parameters"] for each in ({}, keys))
        return whole - split

    def numel(build, *words):
        with torch.device("meta"):
            named = build().named_parameters()
        return sum(p.numel() for name, p in named if any(word in name for word in words))

    # Half of each split weight goes, at 2 bytes an element. A head of 501 rows keeps 251.
    llama, mixtral = on_gpus.llama, on_gpus.mixtral
    assert saved(PRESET, llama) == numel(llama, "proj")
    assert saved(TP, llama) == numel(llama, "proj") + 2 * 250 * 128
    assert saved(EP, mixtral) == numel(mixtral, "experts")
    rules = [{"patterns": [r".*up_proj\.weight$"], "partition_type": "column"}]
    own = {"autotp_size": 2, "partition_config": {"layer_specs": rules}}
    assert saved({"tensor_parallel": own}, llama) == numel(llama, "up_proj")
    assert planned(2, TP | EP, mixtral).layout["expert_parallel"] == 2


@pytest.mark.parametrize(
    ("keys", "zero", "message"),
    [
        ({}, {"offload_optimizer": {"device": "CPU"}}, 'offload_optimizer.device is "CPU"'),
        ({}, {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}, "ratio is 0.5"),
        ({}, {"zero_hpz_partition_size": 3}, "zero_hpz_partition_size: 3 does not divide the 8"),
        ({"data_types": {"grad_accum_dtype": "half"}}, {}, 'grad_accum_dtype is "half"'),
        (TP, {}, "Set tensor_parallel.partition_config"),
    ],
)
def test_a_value_that_cannot_be_planned_is_refused_by_name(keys, zero, message):
    with pytest.raises(ConfigError, match=message):
        planned(2, keys, **zero)


def test_notes_name_the_keys_that_are_not_counted_and_the_dtypes_of_the_state():
    notes = " ".join(planned(3, zero_quantized_gradients=True).notes)
    assert "not counted: zero_optimization.zero_quantized_gradients." in notes
    notes = " ".join(plan(lambda: layers().bfloat16(), world_size=2).notes)
    assert "16 bits under fsdp2, fsdp1, ddp; 32 bits under zero3, zero2, zero1." in notes
    assert "dtypes" not in " ".join(plan(layers, world_size=2).notes)


def test_turning_hpz_off_is_suggested():
    config = zero_config(3, "bf16", stage3_max_reuse_distance=0, zero_hpz_partition_size=2)
    memory = planned(3).per_rank_bytes["reserved"]
    result = plan(layers, config, world_size=8, device="cuda", memory=memory)
    assert result.suggestion.changes == ("turn hpZ off",)


def test_more_ranks_are_suggested_with_a_config_that_deepspeed_takes_for_them():
    config = zero_config(3, "bf16", stage3_max_reuse_distance=0) | {"train_batch_size": 8}
    memory = planned(3).per_rank_bytes["reserved"] - 1
    suggestion = plan(layers, config, world_size=8, device="cuda", memory=memory).suggestion
    assert suggestion.world_size > 8
    assert "train_batch_size" not in suggestion.config.sharding.deepspeed


def test_the_command_takes_a_deepspeed_file_as_it_is(tmp_path, capsys):
    def sizes(text, *flags):
        (file := tmp_path / "ds_config.json").write_text(text)
        arguments = ["tests.oracle:llama", "--world-size", "4", "--seq", "8", "--json", *flags]
        assert main(["plan", *arguments, "--config", str(file)]) == 0
        return json.loads(capsys.readouterr().out)["per_rank_bytes"]

    config = json.dumps(zero_config(2) | {"train_micro_batch_size_per_gpu": 3, "compile": {}})
    recipe = '{"sharding": {"deepspeed": ' + config + "}}"
    assert sizes("// ours\n" + config) == sizes(recipe, "--batch", "3")
    with pytest.raises(ConfigError, match="zero_optimization"):
        plan(layers, {"sharding": {}, "zero_optimization": {}}, world_size=2)
