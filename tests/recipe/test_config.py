import dataclasses
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paraminit import Config, ConfigError


def test_the_default_is_fsdp2_and_nothing_else():
    config = Config()
    assert config.sharding.engine == "fsdp2"
    assert (config.storage, config.checkpointing, config.compile) == (None, None, None)
    assert config == Config.load({}) == pickle.loads(pickle.dumps(config))


@pytest.mark.parametrize("name", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_dtypes_are_spelt_as_people_spell_them(name):
    assert Config(sharding={"param_dtype": name}).sharding.param_dtype is torch.bfloat16


@pytest.mark.parametrize("name", ["fp8", "e4m3", "fp8-e4m3", "torch.float8_e4m3fn"])
def test_fp8_is_e4m3(name):
    assert Config(storage={"dtype": name}).storage.dtype is torch.float8_e4m3fn


@pytest.mark.parametrize(("size", "value"), [("80GB", 80e9), ("80 GiB", 80 * 2**30), (1e9, 1e9)])
def test_sizes_are_spelt_as_people_spell_them(size, value):
    assert Config(checkpointing={"budget": size}).checkpointing.budget == value


@pytest.mark.parametrize("step", ["storage", "checkpointing", "compile"])
def test_a_step_runs_if_its_section_is_there(step):
    for on in (True, "true", {}):
        assert getattr(Config.load({step: on}), step) is not None
    for off in (False, "false", None):
        assert getattr(Config.load({step: off}), step) is None


def test_a_deepspeed_config_chooses_the_engine():
    assert Config(sharding={"deepspeed": "zero.json"}).sharding.engine == "deepspeed"


@pytest.mark.parametrize("target", [None, [], 2, "first-2", {"attention": [0, 1]}])
def test_llm_foundrys_key_is_the_target(target):
    data = {"activation_checkpointing_target": target, "checkpointing": {"mode": "selective"}}
    config = Config.load(data)
    assert config == Config(checkpointing={"target": target, "mode": "selective"})
    assert config.to_dict() == data
    assert config.replace(checkpointing={"target": 1}).checkpointing.target == 1


MISTAKES = [
    ({"shardng": {}}, "shardng: There is no such key. Did you mean 'sharding'?"),
    ({"norms": {"lowprecision": True}}, "norms.lowprecision: .* Did you mean 'low_precision'"),
    ({"norms": {"zzz": True}}, "The keys here are low_precision, fast"),
    ({"weights": "x"}, "weights: .* Did you mean materialize.weights"),
    ({"sharding": {"blocks": "x"}}, "blocks at the top level"),
    ({"sharding.engine": "ddp"}, "engine goes inside the section sharding"),
    ({"sharding": "ddp"}, "sharding: 'ddp' is not a section.* sharding.engine"),
    ({"sharding": {"engine": "fdsp2"}}, "sharding.engine: .* Did you mean 'fsdp2'"),
    ({"sharding": {"param_dtype": "bflaot16"}}, "param_dtype: .* Did you mean 'bfloat16'"),
    ({"sharding": {"param_dtype": "fp8"}}, "param_dtype: 'fp8' is not one of"),
    ({"sharding": {"replicas": True}}, "sharding.replicas: True is not a whole number"),
    ({"sharding": {"replicas": 0}}, "sharding.replicas: 0 is not"),
    ({"sharding": {"engine": "ddp", "replicas": 2}}, "replicas: It is for fsdp2 and fsdp1"),
    ({"sharding": {"engine": "fsdp2", "deepspeed": "z.json"}}, "deepspeed: It is for deepspeed"),
    ({"sharding": {"engine": "deepspeed"}}, "sharding.deepspeed: This engine needs its config"),
    ({"norms": {"fast": "ture"}}, "norms.fast: .* Did you mean 'true'"),
    ({"storage": {"scaling": None}}, "storage.scaling: null is not one of channel, none"),
    ({"storage": {"skip": "("}}, "storage.skip: .* not a regular expression"),
    ({"storage": {"dtype": "bf16", "compute_dtype": "fp16"}}, "compute_dtype: It must be larger"),
    ({"checkpointing": {"budget": "lots"}}, "checkpointing.budget: 'lots' is not a size"),
    ({"checkpointing": {"budget": "1GB", "target": 2}}, "budget: A budget chooses the target"),
    ({"checkpointing": {"target": 0.5}}, "checkpointing.target: 0.5 is not a whole number"),
    ({"checkpointing": {"target": nn.Linear}}, "checkpointing.target: .* class by its name"),
    ({"checkpointing": False, "activation_checkpointing_target": 1}, "Keep one of them"),
    ({"activation_checkpointing_target": 0.5}, "^activation_checkpointing_target: 0.5"),
    ({"materialize": {"on_mismatch": "init"}}, "on_mismatch: .* without materialize.weights"),
    ({"materialize": {"device": "cdua"}}, "materialize.device: .* Did you mean 'cuda'"),
    ({"blocks": []}, "blocks: The list is empty"),
    ({"checkpointing": {"target": [0, None]}}, "checkpointing.target: .* an empty item"),
    ({1: 2}, "The key 1 is not a string"),
    ({"version": "one"}, "version: 'one' is not a whole number"),
    ({"version": 2, "new_step": {}}, "version 2, .* up to version 1. Upgrade paraminit"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES)
def test_a_mistake_is_told_with_its_path_and_the_nearest_spelling(data, message):
    with pytest.raises(ConfigError, match=message):
        Config.load(data)


def test_a_dict_that_holds_itself_is_refused():
    data = {}
    data["checkpointing"] = data
    with pytest.raises(ConfigError, match="levels deep"):
        Config.load(data)


def test_a_dict_comes_back_unchanged_and_unshared():
    data = {"checkpointing": {"target": [1], "mode": "full"}, "storage": {"dtype": "FP8"}}
    config = Config.load(data)
    assert config.to_dict() == data
    data["checkpointing"]["target"].append(2)
    config.to_dict()["checkpointing"]["target"].append(3)
    assert config.checkpointing.target == config.to_dict()["checkpointing"]["target"] == [1]


def test_replace_merges_into_sections_and_none_takes_out():
    config = Config.load({"checkpointing": {"budget": "1GB"}, "compile": True, "storage": True})
    changed = config.replace(checkpointing={"budget": None, "target": 2}, compile=None)
    assert changed.to_dict() == {"checkpointing": {"target": 2}, "storage": True}
    assert config.checkpointing.budget == 10**9
    with pytest.raises(ConfigError, match="Did you mean 'compile'"):
        config.replace(compil=None)


def test_replace_can_give_a_default_config_to_deepspeed():
    assert Config().replace(sharding={"deepspeed": "z.json"}).sharding.engine == "deepspeed"


def test_the_dataclass_functions_work():
    config = dataclasses.replace(Config.load({"storage": True, "compile": True}), compile=None)
    assert Config.load(config.to_dict()) == Config(storage=True)
    assert Config.load(dataclasses.asdict(config)) == config


TEXT = st.text("a1( -.²\0", max_size=4)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
FULL = Config(storage=True, checkpointing=True, compile=True)
PATHS = [
    (name, key)
    for name, section in dataclasses.asdict(FULL).items()
    for key in [None, *(section if isinstance(section, dict) else ())]
]


@given(st.sampled_from(PATHS), JUNK)
def test_any_value_is_taken_or_refused_by_its_path(path, value):
    name, key = path
    try:
        config = Config.load({name: {key: value} if key else value})
    except ConfigError as error:
        assert str(error).startswith(name)
    else:
        assert Config.load(config.to_dict()) == config
