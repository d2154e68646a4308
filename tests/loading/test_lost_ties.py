"""A head that was tied is not taken for a new one, where the checkpoint has no record of it."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import Linear

from paraminit import WeightsError, load, materialize
from tests.loading.common import loaded_plainly, trained
from tests.loading.test_accounting import net, untied_llama
from tests.oracle import assert_same, lazily, llama, plainly

pytestmark = pytest.mark.filterwarnings("ignore:.*were not loaded")
BODY = {"tokens": lambda: nn.Embedding(9, 4), "layer": (4, 4)}


def tied(head="head"):
    model = net(**BODY, **{head: (4, 9, False)})()
    model[head].weight = model.tokens.weight
    return model


@pytest.mark.parametrize("head", ["head", "output"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_head_in_the_shape_of_an_embedding_is_refused_with_both_fixes(head, prefix, tmp_path):
    saved, build = trained(lambda: tied(head)), net(**BODY, **{head: (4, 9, False)})
    state = {name: each.detach() for name, each in saved.named_parameters()}
    save_file({prefix + key: each for key, each in state.items()}, tmp_path / "model.safetensors")
    fixes = rf"model\.{head}\.weight = model\.tokens\.weight.*strict=False"
    with pytest.raises(WeightsError, match=fixes):
        materialize(model := lazily(build), weights=tmp_path)
    materialize(model, weights=tmp_path, strict=False)
    assert_same(model, loaded_plainly(build, state))
    materialize(model := lazily(lambda: tied(head)), weights=tmp_path)
    assert_same(model, saved)


@pytest.mark.parametrize(
    "head",
    [
        (4, 8, False),
        (4, 9, True),
        lambda: nn.Sequential(Linear(4, 4, False), Linear(4, 9, False)),
        (4, 4, True),
    ],
    ids=["another shape", "a bias", "a further matrix", "the shape of a hidden layer"],
)
def test_a_head_that_no_tie_explains_is_new(head):
    state, build = trained(net(**BODY)).state_dict(), net(**BODY, head=head)
    materialize(model := lazily(build), weights=state)
    assert_same(model, loaded_plainly(build, state))


def test_a_config_may_say_that_nothing_was_tied(tmp_path):
    save_file(state := trained(net(**BODY)).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    load(model := plainly(build := net(**BODY, head=(4, 9, False))), tmp_path)
    assert_same(model, loaded_plainly(build, state))


def table(rows):
    return lambda: nn.Embedding(rows, 4)


@pytest.mark.parametrize("container", ["file", "state_dict"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"token_type_embeddings": table(2)}, {"classifier": (4, 2, False)}),
        ({"wpe": table(6)}, {"score": (4, 6, False)}),
        ({"embed_positions": table(12)}, {"score": (4, 12, False)}),
        ({"time_embed": lambda: nn.Sequential(Linear(4, 4))}, {"pooler": (4, 4)}),
        ({"x_embedder": (4, 4, False)}, {"pooler": (4, 4, False)}),
        ({"head": (4, 5)}, {"head_dist": (4, 5)}),
        ({"reward_head": (4, 1)}, {"value_head": (4, 1)}),
    ],
    ids=lambda parts: next(iter(parts)),
)
def test_a_shape_that_agrees_by_chance_is_no_tie(old, new, container, tmp_path):
    state, build = trained(net(**BODY, **old)).state_dict(), net(**BODY, **old, **new)
    save_file(state, tmp_path / "model.safetensors")
    materialize(model := lazily(build), weights=tmp_path if container == "file" else state)
    assert_same(model, loaded_plainly(build, state))


@pytest.mark.parametrize(("name", "head"), [("tokens", "head"), ("table", "lm_head")])
def test_an_embedding_may_be_a_bare_parameter(name, head):
    model = net(layer=(4, 4), **{head: (4, 9, False)})()
    model.register_parameter(name, nn.Parameter(torch.ones(9, 4)))
    state = {key: each for key, each in model.state_dict().items() if head not in key}
    with pytest.raises(WeightsError, match=rf"model\.{head}\.weight = model\.{name}\)"):
        load(model, state)


def test_a_second_head_without_a_bias_is_new_only_if_the_checkpoint_lists_its_modules():
    build = net(**BODY, head=(4, 2, False), aux_head=(4, 2, False))
    state = trained(net(**BODY, head=(4, 2, False))).state_dict()
    with pytest.raises(WeightsError, match=r"aux_head\.weight, which has the shape of head"):
        load(build(), dict(state))
    load(model := plainly(build), state)
    assert_same(model, loaded_plainly(build, state))


def test_a_listed_head_without_tensors_was_a_shared_layer():
    state = (model := net(**BODY, head=(4, 2), aux_head=(4, 2))()).state_dict()
    del state["aux_head.weight"], state["aux_head.bias"]
    with pytest.raises(WeightsError, match=r"\(model\.aux_head = model\.head\)"):
        load(model, state)
    model.aux_head = model.head
    assert not load(model, state).initialized


def test_another_head_in_the_checkpoint_does_not_hide_a_tie():
    state = dict(trained(llama).named_parameters()) | {"v_head.weight": torch.ones(1, 32)}
    with pytest.raises(WeightsError, match=r"lm_head.weight.*tied to"):
        load(untied_llama(), state)


def test_a_head_of_ones_own_on_a_transformers_model_is_refused(tmp_path):
    (base := trained(llama).model).save_pretrained(tmp_path)
    build = net(body=lambda: llama().model, head=(32, base.config.vocab_size, False))
    with pytest.raises(WeightsError, match=r"head\.weight, which has the shape of body\.embed"):
        load(build(), tmp_path)
