import functools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from paraminit import WeightsError, apply_layerwise_upcasting, is_lazy, materialize, rng
from paraminit.weights.files import FileTensor
from tests.loading.common import Net, loaded_plainly, state_of, trained
from tests.oracle import assert_same, cast, lazily, llama, module, plainly

KEYS = list(Net().state_dict())
quietly = pytest.mark.filterwarnings("ignore:.*were not loaded")


def saved(state, folder):
    save_file(state, folder / "model.safetensors")
    return folder


@quietly
@settings(max_examples=30)
@given(
    layers=st.lists(st.sets(st.sampled_from(KEYS), min_size=1), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    lazy=st.booleans(),
)
def test_any_layers_of_weights_equal_a_plain_build_then_load_state_dict(layers, dtype, lazy):
    states = [
        {key: torch.rand_like(value.double()) * 9 for key, value in state.items() if key in keys}
        for keys in layers
        for state in [Net().state_dict()]
    ]
    for state in states:
        if {"embed.weight", "decoder.weight"} <= state.keys():
            state["decoder.weight"] = state["embed.weight"].clone()
    model = lazily(Net, dtype=dtype) if lazy else cast(plainly(Net), dtype)
    generator = torch.get_rng_state()
    materialize(model, weights=states, strict=False)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same(model, loaded_plainly(lambda: cast(Net(), dtype), *states))


def test_a_partial_checkpoint_leaves_the_head_and_the_rotary_table_as_a_plain_build_has_them(
    tmp_path,
):
    build = functools.partial(llama, tie_word_embeddings=False)
    state = state_of(trained(build), without="lm_head") | {"extra": torch.ones(1)}
    model = lazily(build, dtype=torch.bfloat16)
    model.config.save_pretrained(tmp_path)  # it shows that the head was not tied
    with pytest.warns(UserWarning, match=r"1 parameter.*lm_head.weight.*extra") as caught:
        report = materialize(model, weights=saved(state, tmp_path))
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(model, loaded_plainly(lambda: cast(build(), torch.bfloat16), state))
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert set(report.loaded) == state.keys() - {"extra"} and report.unused == ("extra",)
    assert {"lm_head.weight", "model.rotary_emb.inv_freq"} <= set(report.initialized)
    assert not set(report.loaded) & set(report.initialized)
    assert report["model.norm.weight"].source == "model.safetensors: model.norm.weight"
    assert "normal_" in report["lm_head.weight"].source
    assert json.loads(json.dumps(report.to_dict()))["unused"] == ["extra"]
    assert "1 unused" in report.summary()


def test_nothing_is_drawn_or_computed_for_what_is_loaded(monkeypatch):
    @module
    def build(self):
        self.layer = nn.Linear(64, 64)
        nn.init.orthogonal_(self.layer.weight)

    state, model = state_of(trained(build)), lazily(build)
    monkeypatch.setattr(rng, "fill", None)
    assert not materialize(model, weights=state, strict=True).slow
    assert torch.equal(model.layer.weight, state["layer.weight"])


@pytest.mark.parametrize("absent", ["embed", "decoder"])
def test_a_tied_weight_may_be_stored_under_either_name(absent):
    state, model = state_of(trained(), without=absent), lazily(Net)
    report = materialize(model, weights=state, strict=True)
    assert_same(model, loaded_plainly(Net, state))
    assert list(report.loaded) == KEYS


def test_the_model_shares_no_memory_with_a_state_dict():
    state, model = state_of(trained()), lazily(Net)
    materialize(model, weights=state)
    state["head.weight"].zero_()
    assert model.head.weight.all()


def test_another_lazy_models_state_dict_is_a_source():
    teacher, model = lazily(lambda: trained(seed=3)), lazily(Net)
    materialize(model, weights=teacher.state_dict())
    assert_same(model, trained(seed=3))
    assert is_lazy(teacher)


def test_a_one_element_vector_fills_a_scalar():
    state = state_of(trained()) | {"blocks.0.1.num_batches_tracked": torch.tensor([8])}
    materialize(model := lazily(Net), weights=state, strict=True)
    assert_same(model, loaded_plainly(Net, state))


@pytest.mark.parametrize(
    ("without", "more", "words"),
    [
        ("head.bias", {}, "1 missing: head.bias"),
        ("blocks.0.1.running_var", {}, "1 missing: blocks.0.1.running_var"),
        ((), {"stray": torch.ones(1)}, "1 unused: stray"),
    ],
)
def test_strict_refuses_missing_and_unused_tensors(without, more, words):
    model = lazily(Net)
    with pytest.raises(WeightsError, match=words):
        materialize(model, weights=state_of(trained(), without) | more, strict=True)
    materialize(model)
    assert_same(model, plainly(Net))


def test_a_shape_mismatch_is_an_error_that_names_the_options():
    state = state_of(trained(lambda: Net(classes=5)))
    with pytest.raises(WeightsError, match=r"head.weight is \(5, 6\) there and \(3, 6\).*overlap"):
        materialize(lazily(Net), weights=state)


def test_mismatched_tensors_can_be_initialised():
    other, model = trained(lambda: Net(classes=5)), lazily(Net)
    with pytest.warns(UserWarning, match="head.weight, head.bias"):
        report = materialize(model, weights=state_of(other), on_mismatch="init", strict=True)
    assert_same(model, loaded_plainly(Net, state_of(other, without="head")))
    assert report.unused == ("head.weight", "head.bias")


@pytest.mark.parametrize("make", [lazily, plainly])
def test_a_grown_vocabulary_keeps_the_overlap(make):
    other, model = trained(lambda: Net(vocab=7, classes=5)), make(Net)
    report = materialize(model, weights=state_of(other), on_mismatch="overlap")
    expected = loaded_plainly(Net, state_of(other, without=("embed", "decoder", "head")))
    expected.embed.weight.data[:7] = other.embed.weight
    expected.head.load_state_dict({k: v[:3] for k, v in other.head.state_dict().items()})
    assert_same(model, expected)
    assert "Loaded in part: embed.weight" in report.summary()


def test_a_mismatch_that_a_later_checkpoint_overrides_is_none():
    base, head = state_of(trained(lambda: Net(classes=5))), state_of(trained(), "blocks")
    materialize(model := lazily(Net), weights=[base, head], strict=True)
    assert_same(model, loaded_plainly(Net, base | head))


@pytest.mark.parametrize("failing", [1, 6, len(KEYS) - 1])
def test_a_read_that_fails_midway_changes_nothing_and_a_second_try_works(
    failing, tmp_path, monkeypatch
):
    def build():
        model = lazily(Net)
        model.head = nn.Linear(6, 3)
        return model

    state, model, reads = state_of(trained()), build(), iter(range(1, 99))
    read = FileTensor.read

    def flaky(*args):
        if next(reads) == failing:
            raise OSError("the disk is gone")
        read(*args)

    monkeypatch.setattr(FileTensor, "read", flaky)
    with pytest.raises(Exception, match="the disk is gone"):
        materialize(model, weights=saved(state, tmp_path))
    assert is_lazy(model.embed)
    materialize(model)
    materialize(expected := build())
    assert_same(model, expected)
    materialize(model, weights=tmp_path)
    assert_same(model, trained())


@pytest.mark.parametrize("make", [lazily, plainly])
@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_checkpoint_goes_straight_into_low_precision_storage(make, storage, tmp_path):
    def stored(model):
        apply_layerwise_upcasting(model.requires_grad_(False), storage, torch.float32)
        return model

    model = stored(make(Net))
    state = state_of(trained(), without="embed")
    report = materialize(model, weights=saved(state, tmp_path), strict=True)
    assert_same(model, stored(trained()))
    assert list(report.loaded) == KEYS and report.initialized == ("table",)


def test_quantized_codes_are_not_taken_for_weights():
    codes = torch.ones(3, 6).to(torch.float8_e4m3fn)
    state = state_of(trained()) | {"head.weight": codes, "head.weight_step": torch.ones(1)}
    with pytest.raises(WeightsError, match=r"quantized.*head.weight_step"):
        materialize(lazily(Net), weights=state)


def test_extra_state_that_the_weights_lack_is_missing():
    class Counted(nn.Linear):
        def set_extra_state(self, state):
            self.count = state

    model, state = lazily(lambda: Counted(2, 2)), nn.Linear(2, 2).state_dict()
    with pytest.raises(WeightsError, match="1 missing: _extra_state"):
        materialize(model, weights=state)
    with pytest.warns(UserWarning, match="_extra_state"):
        materialize(model, weights=state, strict=False)


def test_a_meta_model_is_refused():
    with pytest.raises(WeightsError, match="meta device"):
        materialize(Net().to("meta"), weights=state_of(trained()))


@pytest.mark.parametrize(
    "options",
    [{"rename": {"a": "b"}}, {"on_mismatch": "init"}, {"weights": {}, "on_mismatch": "ignore"}],
)
def test_options_are_checked(options):
    with pytest.raises(ValueError, match="on_mismatch"):
        materialize(lazily(Net), **options)
