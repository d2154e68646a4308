"""An adapter loads by default only if the model's settings give its saved outputs."""

import json

import peft
import pytest
import torch

from paraminit import WeightsError, load
from tests.oracle import llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.tensor([[1, 2, 3, 4]])
INDICES, KEY = "trainable_token_indices", "projection_prng_key"
UNSAVED = {"save_projection": False}
# The adapter's type, the saved settings, and the model's.
DIFFERENT = {
    "use_rslora": ("Lora", {}, {"use_rslora": True}),
    "alpha_pattern": ("Lora", {}, {"alpha_pattern": {"^model.layers.1.self_attn.q_proj": 32}}),
    "layer_replication": (
        "Lora",
        {"layer_replication": [(0, 2), (0, 1)]},
        {"layer_replication": [(0, 2), (1, 2)]},
    ),
    "alora_invocation_tokens": (
        "Lora",
        {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"},
        {"task_type": "CAUSAL_LM"},
    ),
    INDICES: ("Lora", {INDICES: [1, 2]}, {INDICES: {"embed_tokens": [2, 1]}}),
    KEY: ("Vera", {KEY: 1, **UNSAVED}, UNSAVED),
    "alpha": ("LoHa", {"alpha": 4}, {}),
    "randlora_alpha": ("RandLora", {"randlora_alpha": 4}, {}),
    "apply_GS": ("HRA", {"apply_GS": True}, {}),
    "use_cayley_neumann": (
        "OFT",
        {"oft_block_size": 0, "use_cayley_neumann": False},
        {"oft_block_size": 0},
    ),
}
EQUAL = {
    "a pattern's spelling": (
        "Lora",
        {"alpha_pattern": {"q_proj": 32}},
        {"alpha_pattern": {"^model.layers.*.self_attn.q_proj": 32}},
    ),
    "a pattern for all": ("Lora", {"alpha_pattern": {"q_proj": 16}}, {"lora_alpha": 16}),
    "the rank in a pattern": ("Lora", {"r": 2, "rank_pattern": {"q_proj": 4}}, {}),
    "rsLoRA": ("Lora", {"lora_alpha": 8, "use_rslora": True}, {"lora_alpha": 16}),
    "LoKr's pattern": ("LoKr", {"alpha_pattern": {"q_proj": 4}}, {"alpha": 4}),
    "tokens": ("Lora", {INDICES: [1, 2]}, {INDICES: {"embed_tokens": [1, 2]}}),
    "ranges of layers": (
        "Lora",
        {"layer_replication": [(0, 2), (0, 1)]},
        {"layer_replication": [(0, 1), (1, 2), (0, 1)]},
    ),
    "training": ("Lora", {"lora_dropout": 0.5, "init_lora_weights": "gaussian"}, {}),
    "DeLoRA's first bound": ("Delora", {"lambda_pattern": {"q_proj": 3}}, {}),
    "targets that PEFT filled in": ("IA3", {}, {}),
    "targets": ("Lora", {"target_modules": ".*q_proj", "task_type": "CAUSAL_LM"}, {}),
    "a field that is off": ("Lora", {"qalora_group_size": 4}, {}),
    "VeRA's saved projections": ("Vera", {KEY: 1}, {}),
    "RandLoRA's saved projections": ("RandLora", {KEY: 1}, {}),
}


def adapted(kind, settings):
    torch.manual_seed(0)
    settings = {"target_modules": ["q_proj"]} | ({} if kind == "IA3" else {"r": 4}) | settings
    return peft.get_peft_model(llama(), getattr(peft, f"{kind}Config")(**settings)).eval()


def save(kind, settings, folder):
    """The logits. The config lacks two keys if they are unset, as those of older versions do."""
    model = adapted(kind, settings)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_()
    model.save_pretrained(folder)
    config = json.loads((path := folder / "adapter_config.json").read_text())
    absent = {"use_rslora", "alpha_pattern"} - settings.keys()
    path.write_text(json.dumps({key: each for key, each in config.items() if key not in absent}))
    return model(TOKENS).logits


@pytest.mark.parametrize("field", DIFFERENT)
def test_settings_that_change_the_outputs_are_refused(field, tmp_path):
    kind, saved, own = DIFFERENT[field]
    expected = save(kind, saved, tmp_path)
    with pytest.raises(WeightsError, match=f"{field} .*is .* there.*strict=False"):
        load(model := adapted(kind, own), tmp_path)
    load(model, tmp_path, strict=False)
    assert not torch.equal(model(TOKENS).logits, expected)
    load(model := adapted(kind, saved), tmp_path)
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize("case", EQUAL)
def test_an_equal_adapter_may_be_spelled_differently(case, tmp_path):
    kind, saved, own = EQUAL[case]
    expected = save(kind, saved, tmp_path)
    load(model := adapted(kind, own), tmp_path)
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_larger_rank_needs_the_same_scale(tmp_path):
    expected = save("Lora", {}, tmp_path)
    with pytest.raises(WeightsError, match=r"r is 4 there.*scale"):
        load(adapted("Lora", {"r": 8}), tmp_path, on_mismatch="overlap")
    load(model := adapted("Lora", {"r": 8, "lora_alpha": 16}), tmp_path, on_mismatch="overlap")
    torch.testing.assert_close(model(TOKENS).logits, expected)


def test_a_config_that_peft_cannot_read_is_refused(tmp_path):
    save("Lora", {}, tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "UNHEARD_OF"}')
    with pytest.raises(WeightsError, match=r"PEFT cannot read.*UNHEARD_OF"):
        load(adapted("Lora", {}), tmp_path)
