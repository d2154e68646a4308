"""What modules do to a checkpoint as they load it is done as in `load_state_dict`."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from paraminit import WeightsError, apply_layerwise_upcasting, load, materialize, shard
from tests.loading.common import state_of, trained
from tests.loading.test_ranks import ZERO3, assert_partitions_same
from tests.oracle import assert_same, lazily, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Shifted(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"] - 1
        super()._load_from_state_dict(state, prefix, *rest)


class Transposed(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, *rest)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "bias"] = -state[prefix + "bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Counting(nn.Linear):
    steps = None

    def get_extra_state(self):
        return {"steps": 7}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def split():
    def hook(module, state, prefix, *_):
        state[prefix + "q.weight"], state[prefix + "k.weight"] = state.pop(prefix + "qk").chunk(2)

    layer = nn.ModuleDict({name: nn.Linear(4, 3, bias=False) for name in "qk"})
    layer.register_load_state_dict_pre_hook(hook)
    return layer


def clamped():
    def hook(module, _):
        module.weight.data.clamp_(-0.5, 0.5)

    (layer := nn.Linear(4, 3)).register_load_state_dict_post_hook(hook)
    return layer


def patched():
    def method(*arguments):
        nn.Linear._load_from_state_dict(layer, *arguments)
        layer.bias.requires_grad_(False).neg_()

    layer = nn.Linear(4, 3)
    layer._load_from_state_dict = method
    return layer


def old_weight_norm():
    return {"weight_g": values(3, 1), "weight_v": values(3, 4), "bias": values(3)}


def observed():
    (observer := PerChannelMinMaxObserver())(values(3, 4))
    return observer.state_dict()


def linear():
    return {"weight": values(3, 4), "bias": values(3)}


# A layer, and the state that it is given.
CASES = {
    "arithmetic": (lambda: Shifted(4, 3), linear),
    "rename": (lambda: Transposed(4, 3), lambda: {"kernel": values(4, 3), "bias": values(3)}),
    "split": (split, lambda: {"qk": values(6, 4)}),
    "post-hook": (clamped, linear),
    "method of the instance": (patched, linear),
    "old version": (lambda: Versioned(4, 3), linear),
    "weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
        old_weight_norm,
    ),
    "old batch norm": (
        lambda: nn.BatchNorm1d(3),
        lambda: state_of(trained(lambda: nn.BatchNorm1d(3)), without="num_batches"),
    ),
    "resized buffers": (PerChannelMinMaxObserver, observed),
}


def case(name):
    """With a layer beside it that has no hooks, and the model that `load_state_dict` gives."""
    layer, given = CASES[name]

    def build():
        return nn.Sequential(nn.Linear(4, 3), layer())

    parts = {0: linear(), 1: given()}
    state = {f"{part}.{key}": value for part in parts for key, value in parts[part].items()}
    (expected := plainly(build)).load_state_dict(state)
    return build, state, expected


@pytest.mark.parametrize("make", [lazily, plainly])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_load_state_dict(name, make, tmp_path):
    build, state, expected = case(name)
    save_file({f"module.{k}": v.clone() for k, v in state.items()}, tmp_path / "model.safetensors")
    for weights in (state, tmp_path):
        load(model := make(build), weights, strict=True)
        materialize(model)
        assert_same(model, expected)


def on_shards():
    quick_deepspeed()
    for name in CASES:
        build, state, expected = case(name)
        materialize(partitioned := lazily(build), deepspeed=ZERO3)
        for model in (shard(lazily(build)), shard(plainly(build)), partitioned):
            materialize(model, weights=state, strict=True)
            assert_partitions_same(model, expected)


def test_hooks_see_whole_tensors_on_sharded_models():
    run_ranks(2, on_shards)


def test_hooks_see_the_values_of_weights_in_low_precision_storage():
    def stored(model):
        apply_layerwise_upcasting(model.requires_grad_(False), torch.float8_e4m3fn, torch.float32)
        return model

    build, state, expected = case("split")
    materialize(model := stored(lazily(build)), weights=state, strict=True)
    assert_same(model, stored(expected))


def test_versions_and_extra_state_come_from_the_file(tmp_path):
    def build():
        return nn.Sequential(Versioned(4, 3), Counting(3, 3))

    torch.save({"model": (saved := build()).state_dict()}, tmp_path / "model.pt")
    materialize(model := lazily(build), weights=tmp_path, strict=True)
    assert torch.equal(model[0].bias, saved[0].bias) and model[1].steps == 7


def test_a_load_that_fails_undoes_what_hooks_did():
    def build():
        return nn.Sequential(Counting(3, 3), nn.Linear(3, 3))

    state = build().state_dict()
    del state["1.bias"]
    with pytest.raises(WeightsError, match=r"missing: 1\.bias"):
        materialize(model := lazily(build), weights=state)
    assert model[0].steps is None


def test_a_models_own_load_state_dict_need_not_say_what_differs():
    class Doubling(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({key: 2 * value for key, value in state.items()}, strict=False)

    model = lazily(lambda: Doubling(4, 3))
    with pytest.raises(WeightsError, match=r"1 missing: bias\. 1 unused: offset"):
        materialize(model, weights={"weight": values(3, 4), "offset": values(3)})
    materialize(model, weights=linear())
    assert torch.equal(model.weight, 2 * values(3, 4))


def test_a_hook_that_raises_is_named():
    with pytest.raises(WeightsError, match="loading code of Transposed raised KeyError"):
        materialize(lazily(lambda: Transposed(4, 3)), weights=linear())
