"""By default only a whole head or adapter may differ between a model and its checkpoint."""

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.nn import Linear

from paraminit import WeightsError, load, materialize, prepare
from tests.loading.common import Net, loaded_plainly, state_of, trained
from tests.oracle import assert_same, cast, lazily, llama, plainly

pytestmark = pytest.mark.filterwarnings("ignore:.*were not loaded")


def net(**parts):
    """A builder. A part is a builder too, or the widths of a linear layer."""
    return lambda: nn.ModuleDict(
        {name: part() if callable(part) else Linear(*part) for name, part in parts.items()}
    )


def mlp(*widths):
    return lambda: nn.Sequential(*map(Linear, widths, widths[1:]))


def blocks():
    return nn.Sequential(*(net(attn=(4, 4), mlp=(4, 4))() for _ in range(2)))


# What the smaller of two networks has, and what only the larger has.
HEADS = {
    "named": ({"body": mlp(4, 8, 8)}, {"head": mlp(8, 8, 8, 2)}),
    "last layer": ({"body": mlp(4, 8, 8)}, {"proj": (8, 2)}),
    "of a wrapped ResNet": ({"net": net(conv=(4, 8))}, {"net": net(conv=(4, 8), fc=(8, 2))}),
    "one of several": ({"heads": net(a=(4, 2))}, {"heads": net(a=(4, 2), b=(4, 3))}),
}
OTHER_PARTS = {
    "hidden layer": ({"first": (4, 4)}, {"second": (4, 4)}),
    "three layers": ({"a": (4, 8)}, {"b": (8, 8), "c": (8, 9), "d": (9, 2)}),
    "decoder": ({"encoder": (4, 8)}, {"decoder": (8, 4)}),
    "embedding": ({"layer": (4, 8)}, {"pos_embed": (9, 4)}),
    "norm": ({"layer": (4, 4)}, {"norm": lambda: nn.LayerNorm(4)}),
    "attention": ({"layer": (4, 4)}, {"multihead_attn": lambda: nn.MultiheadAttention(4, 2)}),
    "tower": ({"layer": (4, 4)}, {"predictor": blocks}),
    "block": ({"layers": mlp(4, 4)}, {"layers": mlp(4, 4, 4)}),
    "layer of a block": ({"block": net(up=(4, 8))}, {"block": net(up=(4, 8), output=(8, 4))}),
    "half a head": ({"head": net(dense=(4, 8))}, {"head": net(dense=(4, 8), out=(8, 2))}),
    "after the head": ({"head": (4, 2)}, {"linear": (4, 8)}),
    "half an adapter": ({"lora_A": (4, 2)}, {"lora_B": (2, 2)}),
}


@pytest.mark.parametrize("case", HEADS)
def test_a_whole_head_may_be_new_or_left_out(case):
    small, large = net(**HEADS[case][0]), net(**HEADS[case][0] | HEADS[case][1])
    for build, saved in ((small, large), (large, small)):
        materialize(model := lazily(build), weights=(state := state_of(trained(saved))))
        assert_same(model, loaded_plainly(build, state))


@pytest.mark.parametrize("case", OTHER_PARTS)
def test_any_other_part_is_refused_unless_strict_is_false(case):
    shared, more = OTHER_PARTS[case]
    small, large = net(**shared), net(**shared | more)
    for build, saved, word in ((small, large, "unused"), (large, small, "missing")):
        model, state = lazily(build), state_of(trained(saved))
        with pytest.raises(WeightsError, match=f"{word}: {next(iter(more))}.*strict=False"):
            materialize(model, weights=state)
        materialize(model, weights=state, strict=False)
        assert_same(model, loaded_plainly(build, state))


def test_a_renamed_head_is_refused_with_the_rename_that_loads_it():
    build, saved = net(body=(4, 4), head=(4, 2)), net(body=(4, 4), classifier=(4, 2))
    model, state = lazily(build), state_of(trained(saved))
    with pytest.raises(WeightsError, match=r"rename=\{'classifier': 'head'\}"):
        materialize(model, weights=state)
    materialize(model, weights=state, rename={"classifier": "head"})
    assert_same(model, trained(build))


def transformer(name, **options):
    cls = getattr(transformers, name)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
    config = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2} | options
    return lambda: cls(cls.config_class(**config))


@pytest.mark.parametrize(
    ("saved", "built"),
    [
        ("BertForPreTraining", "BertForSequenceClassification"),
        ("BertForPreTraining", "BertForMaskedLM"),
        ("BertModel", "BertForMaskedLM"),
        ("ModernBertForMaskedLM", "ModernBertForSequenceClassification"),
        ("LlamaForCausalLM", "LlamaForSequenceClassification"),
        ("LlamaForCausalLM", "LlamaModel"),
    ],
)
def test_transformers_heads_may_be_swapped(saved, built, tmp_path):
    trained(transformer(saved)).save_pretrained(tmp_path)
    report = materialize(model := lazily(transformer(built)), weights=tmp_path)
    expected, found = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert set(model.state_dict()) - set(report.loaded) <= set(found["missing_keys"])
    for name in report.loaded:
        assert torch.equal(model.state_dict()[name], expected.state_dict()[name]), name


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_hidden_layers": 1}, "unused: model.layers.1"),
        ({"num_hidden_layers": 3}, "missing: model.layers.2"),
        ({"attention_bias": True}, "missing: model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_model_of_another_config_is_refused(options, words):
    state = state_of(trained(transformer("LlamaForCausalLM")))
    with pytest.raises(WeightsError, match=words):
        materialize(lazily(transformer("LlamaForCausalLM", **options)), weights=state)


def adapted(*targets, config=peft.LoraConfig, **options):
    return lambda: peft.get_peft_model(llama(), config(r=2, target_modules=targets, **options))


def test_an_adapter_is_new_or_loaded_whole(tmp_path):
    base = state_of(trained(llama))
    plainly(adapted("q_proj", "v_proj")).save_pretrained(tmp_path)
    assert materialize(lazily(adapted("q_proj")), weights=base).unused == ()
    for build, weights, words in [
        (adapted("q_proj"), [base, tmp_path], "unused: .*v_proj.lora_A"),
        (adapted("q_proj", "k_proj", "v_proj"), [base, tmp_path], "missing: .*k_proj.lora_A"),
        (adapted("q_proj", "v_proj"), tmp_path, "missing: .*embed_tokens"),
    ]:
        with pytest.raises(WeightsError, match=words):
            materialize(lazily(build), weights=weights)


@pytest.mark.parametrize(
    "setting", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}]
)
def test_an_adapter_needs_the_scale_that_it_was_saved_with(setting, tmp_path):
    (saved := trained(adapted("q_proj", **setting))).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match=f"{next(iter(setting))} is .* there.*strict=False"):
        load(model := plainly(adapted("q_proj")), tmp_path)
    assert load(model, tmp_path, strict=False).loaded
    load(model := trained(adapted("q_proj", **setting)), tmp_path)
    assert_same(model, saved)


@pytest.mark.parametrize(("saved", "family"), [("ForCausalLM", "Llama"), ("Model", "Bert")])
def test_an_adapter_may_bring_a_head_that_the_base_lacks(saved, family, tmp_path):
    def build():
        model = transformer(f"{family}ForSequenceClassification")()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))

    base, adapter = state_of(trained(transformer(family + saved))), trained(build)
    adapter.save_pretrained(tmp_path)
    materialize(model := lazily(build), weights=[base, tmp_path])
    found, expected = map(peft.get_peft_model_state_dict, (model, adapter))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_mask_token_may_be_new_or_left_out():
    plain, masked = Linear(3, 3), Linear(3, 3)
    masked.mask_token = nn.Parameter(torch.ones(1, 1, 3))
    assert load(plain, masked.state_dict()).unused == ("mask_token",)
    assert load(masked, plain.state_dict()).initialized == ("mask_token",)


def test_the_projections_that_vera_saves_have_a_place(tmp_path):
    build = adapted("q_proj", config=peft.VeraConfig)
    plainly(build).save_pretrained(tmp_path)
    assert not materialize(lazily(build), weights=[state_of(trained(llama)), tmp_path]).unused


def test_a_recipe_has_the_same_defaults(tmp_path):
    def prepared(build, **more):
        section = {"weights": str(tmp_path), **more}
        return prepare(lazily(build), {"sharding": {"engine": "none"}, "materialize": section})

    save_file(state := state_of(trained(), without="blocks.1.1"), tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=r"missing: blocks\.1\.1"):
        prepared(Net)
    assert_same(prepared(Net, strict=False), loaded_plainly(Net, state))
    trained(llama).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match=r"too late.*lora_magnitude_vector"):
        prepared(adapted("q_proj", use_dora=True))


KEYS = [key for key in Net().state_dict() if not key.endswith("num_batches_tracked")]
SURPLUS = ["blocks.2.0.weight", "blocks.0.2.weight", "decoder.bias", "mixer.weight", "scale"]


@settings(max_examples=40, derandomize=True)
@given(
    removed=st.sets(st.sampled_from(KEYS), max_size=2),
    added=st.sets(st.sampled_from(SURPLUS), max_size=1),
    has_head=st.booleans(),
    prefix=st.sampled_from(["", "module.", "_orig_mod.", "model."]),
    suffix=st.sampled_from([".safetensors", ".pt"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_random_checkpoint_loads_only_if_all_but_a_head_is_accounted_for(
    tmp_path_factory, removed, added, has_head, prefix, suffix, dtype
):
    head = {"head.weight", "head.bias"}
    removed = removed if has_head else removed | head
    state = {k: v for k, v in state_of(cast(trained(), dtype)).items() if k not in removed}
    state |= {key: torch.ones(6, 6) for key in added}
    path = tmp_path_factory.mktemp("random") / f"model{suffix}"
    (torch.save if suffix == ".pt" else save_file)({prefix + k: v for k, v in state.items()}, path)

    tied = {"embed.weight", "decoder.weight"}
    lacking = removed if tied <= removed else removed - tied
    model = lazily(Net)
    if added or lacking not in (set(), head):
        with pytest.raises(WeightsError, match="differ"):
            materialize(model, weights=path)
        materialize(model)
        assert_same(model, plainly(Net))
    else:
        materialize(model, weights=path)
        assert_same(model, loaded_plainly(Net, state))


def test_a_pooler_that_is_only_a_norm_is_a_head():
    body = nn.Linear(3, 3)
    model = nn.ModuleDict({"body": nn.Linear(3, 3), "pooler": nn.Sequential(nn.LayerNorm(3))})
    with pytest.warns(UserWarning, match="pooler"):
        load(model, body.state_dict(prefix="body."))
    assert torch.equal(model.body.weight, body.weight)


def untied_llama():
    return llama(tie_word_embeddings=False)


@pytest.mark.parametrize("saved", ["folder", "base model", "state dict"])
def test_a_tied_checkpoint_does_not_leave_an_untied_head_random(saved, tmp_path):
    tied, weights = trained(llama), tmp_path
    (tied.model if saved == "base model" else tied).save_pretrained(tmp_path)
    if saved == "state dict":
        weights = load_file(tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=r"lm_head.weight.*tied to .*embed_tokens.*strict=False"):
        load(model := lazily(untied_llama), weights)
    assert materialize(model, weights=weights, strict=False).initialized[-1] == "lm_head.weight"


@pytest.mark.parametrize("copied", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_an_adapters_copies_do_not_hide_a_lost_tie(copied, tmp_path):
    trained(llama).save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, modules_to_save=copied)
    with pytest.raises(WeightsError, match=r"lm_head.*tied to .*embed_tokens"):
        load(lazily(lambda: peft.get_peft_model(untied_llama(), config)), tmp_path)


def test_a_head_of_another_shape_was_never_tied(tmp_path):
    trained(llama).save_pretrained(tmp_path)
    (model := llama()).lm_head = Linear(32, 5, bias=False)
    assert "lm_head.weight" in load(model, tmp_path).initialized


def test_the_base_of_an_untied_model_gets_a_new_head(tmp_path):
    (base := trained(untied_llama).model).save_pretrained(tmp_path)
    for weights in (tmp_path, base.state_dict()):
        assert load(lazily(untied_llama), weights).initialized == ("lm_head.weight",)


def test_a_tie_that_safetensors_noted_is_not_lost(tmp_path):
    build = net(embed=lambda: nn.Embedding(9, 4), head=lambda: Linear(4, 9, bias=False))
    tied = build()
    tied.head.weight = tied.embed.weight
    save_model(tied, str(tmp_path / "model.safetensors"))
    with pytest.raises(WeightsError, match=r"head.weight.*tied to embed.weight"):
        load(build(), tmp_path)
