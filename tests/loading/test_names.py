import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import paraminit
from paraminit import WeightsError, materialize
from tests.loading.common import Net, state_of, trained
from tests.oracle import assert_same, lazily

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def prefixed(prefix):
    return {prefix + key: value for key, value in state_of(trained()).items()}


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.", "state_dict.model."]
)
def test_a_wrappers_prefix_may_be_on_either_side(prefix):
    materialize(model := lazily(Net), weights=prefixed(prefix), strict=True)
    assert_same(model, trained())
    model = wrapped = lazily(Net)
    for name in prefix.removeprefix("state_dict.").split(".")[-2::-1]:
        wrapped = nn.ModuleDict({name: wrapped})
    materialize(wrapped, weights=prefixed(""), strict=True)
    assert_same(model, trained())


def test_wrapped_blocks_keep_their_plain_names():
    model = lazily(Net)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    materialize(model, weights=prefixed(""), strict=True)
    assert torch.equal(model.blocks[0][0].weight, trained().blocks[0][0].weight)


def test_a_models_own_child_named_module_is_no_prefix():
    def build():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)})

    state = {f"module.{key}": value for key, value in state_of(trained(build)).items()}
    for weights in (state_of(trained(build)), state):
        materialize(model := lazily(build), weights=weights, strict=True)
        assert_same(model, trained(build))


def test_a_trainers_checkpoint_loads_its_model(tmp_path):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    torch.save({"model": prefixed(""), "optimizer": optimizer, "step": 5}, tmp_path / "last.pt")
    report = materialize(model := lazily(Net), weights=tmp_path / "last.pt", strict=True)
    assert_same(model, trained())
    assert report.unused == ("optimizer.state.0.exp_avg",)


def test_the_old_weight_norm_names_load():
    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))

    bias, g, v = state_of(trained(build)).values()
    materialize(model := lazily(build), weights={"bias": bias, "weight_g": g, "weight_v": v})
    assert_same(model, trained(build))


def test_a_checkpoint_that_matches_nothing_shows_both_sides_and_the_fix():
    model = lazily(Net)
    with pytest.raises(WeightsError) as caught:
        materialize(model, weights=[prefixed(""), prefixed("student.")])
    for words in ("has: student.embed.weight", "has: embed.weight", "rename={'student.': ''}"):
        assert words in str(caught.value)


@pytest.mark.parametrize(
    "rename",
    [
        {"fc": "head", "net.": ""},
        {"net.fc": "head", "net": ""},
        {"net.fc.weight": "head.weight", "net.fc.bias": "head.bias", "net": ""},
        {re.compile(r"^net\.fc\.(\w+)"): r"head.\1", "net.": ""},
        lambda key: key.removeprefix("net.").replace("fc", "head"),
    ],
)
def test_rename_takes_parts_whole_keys_patterns_or_a_function(rename):
    state = {key.replace("head", "fc"): value for key, value in prefixed("net.").items()}
    materialize(model := lazily(Net), weights=state, rename=rename, strict=True)
    assert_same(model, trained())


def test_rename_can_swap_add_a_prefix_and_drop():
    state = prefixed("") | {"junk.weight": torch.ones(1)}
    swap = {"blocks.0": "blocks.1", "blocks.1": "blocks.0", "junk": None}
    report = materialize(model := lazily(Net), weights=state, rename=swap, strict=True)
    assert_same(model.blocks[0], trained().blocks[1])
    assert report.unused == ("junk.weight",)
    outer = lazily(lambda: nn.ModuleDict({"body": Net()}))
    materialize(outer, weights=prefixed(""), rename={"": "body."}, strict=True)
    assert_same(outer.body, trained())


def test_rename_may_not_give_two_tensors_one_name():
    with pytest.raises(WeightsError, match=r"blocks.0.0.weight and blocks.1.0.weight"):
        materialize(lazily(Net), weights=prefixed(""), rename={"blocks.1": "blocks.0"})


@pytest.mark.parametrize("step", [1, -1])
def test_a_key_beside_its_own_wrapped_spelling_loads_and_the_other_is_unused(step):
    items = [("weight", torch.ones(2, 2)), ("_orig_mod.weight", torch.zeros(2, 2))][::step]
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(WeightsError, match=r"_orig_mod\.weight"):
        paraminit.load(model, dict(items))
    assert paraminit.load(model, dict(items), strict=False).unused == ("_orig_mod.weight",)
    assert torch.equal(model.weight, torch.ones(2, 2))


@pytest.mark.parametrize("step", [1, -1])
def test_a_dotted_key_and_a_nested_one_of_the_same_name_are_refused(step):
    items = [("0.weight", torch.ones(2, 2)), ("0", {"weight": torch.zeros(2, 2)})][::step]
    with pytest.raises(WeightsError, match=r"0\.weight \(again\)"):
        paraminit.load(nn.Sequential(nn.Linear(2, 2, bias=False)), dict(items))


def test_two_metrics_of_the_same_name_do_not_stop_a_load():
    log = {"val": {"loss": torch.ones(())}, "val.loss": torch.ones(())}
    model = nn.Linear(2, 2, bias=False)
    paraminit.load(model, {"model": {"weight": torch.ones(2, 2)}, "log": log})
    assert torch.equal(model.weight, torch.ones(2, 2))


def test_the_keys_0_and_its_text_do_not_replace_each_other():
    weights = {0: {"weight": torch.ones(2, 2)}, "0": {"weight": torch.zeros(2, 2)}}
    with pytest.raises(WeightsError, match=r"0 \(again\)"):
        paraminit.load(nn.Sequential(nn.Linear(2, 2, bias=False)), weights)
