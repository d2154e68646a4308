"""Each of these fails when a step of DeepSpeed's start-up moves, or its config gets a key."""

import importlib
import inspect
import re

import pytest

from paraminit._compat import zero_start
from paraminit._compat.targets import PatchPoint
from paraminit.engines.deepspeed import placement_keys
from paraminit.engines.deepspeed.config import read_config

deepspeed = pytest.importorskip("deepspeed")
TARGETS = [each for each in vars(zero_start).values() if isinstance(each, PatchPoint)]


def source_of(module, name):
    return inspect.getsource(getattr(importlib.import_module(module), name))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_method_is_there_and_takes_its_parameters(target):
    assert callable(zero_start.find(target)[2])


def test_a_method_that_has_moved_is_an_error_that_names_the_version():
    with pytest.raises(RuntimeError, match=rf"{deepspeed.__version__} has no .*\.gone"):
        zero_start.find(zero_start.START._replace(name="DeepSpeedEngine.gone"))


def test_the_degree_of_tp_model_init_is_seen(monkeypatch):
    home, name = zero_start.TP_MODEL_INIT
    monkeypatch.setattr(importlib.import_module(home), name, None)
    monkeypatch.setattr(deepspeed, "set_autotp_mode", lambda training: None)
    assert zero_start.tp_model_init_size() == 1
    deepspeed.tp_model_init(None, tp_size=4, dtype=None)
    assert zero_start.tp_model_init_size() == 4


def test_the_marks_on_parameters_are_still_read():
    init = source_of("deepspeed.runtime.zero.partition_parameters", "Init")
    assert "ds_zero_partition_process_group" in init and "_ds_zero_init_dtype" in init


def test_cutting_layers_sends_nothing():
    for name in ("auto_tp", "auto_ep", "auto_ep_layer", "layers", "replace_module"):
        source = inspect.getsource(importlib.import_module(f"deepspeed.module_inject.{name}"))
        assert not re.search(r"dist\.(broadcast|scatter)\w*\(", source), name


def test_every_key_of_the_sections_that_place_parameters_is_known():
    from deepspeed.runtime.tensor_parallel.config import TPConfig, TPTrainingConfig
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadParamConfig

    def keys(model):
        fields = model.model_fields.items()
        return {key: None for name, field in fields for key in (name, field.alias or name)}

    parser = source_of("deepspeed.module_inject.auto_ep_config", "parse_autoep_config")
    offload = {"offload_param": keys(DeepSpeedZeroOffloadParamConfig)}
    config = {
        "zero_optimization": keys(DeepSpeedZeroConfig) | offload | {"stage": 2},
        "tensor_parallel": keys(TPTrainingConfig) | {"tp": keys(TPConfig)},
        "expert_parallel": dict.fromkeys(re.findall(r'param_dict(?:\.get\(|\[)"(\w+)"', parser)),
    }
    assert "autoep_size" in config["expert_parallel"]
    assert list(placement_keys.unknown_keys(read_config(config))) == []


def test_only_a_top_level_key_whose_name_speaks_of_placement_is_unknown():
    config = {"context_parallel": {}, "wandb": {}, "zero_optimization": {"mics_shard_size": 2}}
    unknown = placement_keys.unknown_keys(read_config(config))
    assert list(unknown) == ["context_parallel", "zero_optimization.mics_shard_size"]
