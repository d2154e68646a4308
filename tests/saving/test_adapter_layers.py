"""An adapter is saved with all the layers that its config names, or not at all."""

import peft
import pytest
from safetensors.torch import load_file
from torch import nn

import paraminit
from tests.engines.deepspeed_layouts import causal_lm


def adapted(**settings):
    return peft.get_peft_model(causal_lm("llama"), peft.LoraConfig(r=2, **settings))


@pytest.mark.parametrize(
    ("settings", "layer"),
    [
        ({"target_modules": "all-linear"}, "model.layers.1.mlp.up_proj"),
        ({"target_modules": r".*\.q_proj"}, "model.layers.0.self_attn.q_proj"),
        ({"target_parameters": ["up_proj.weight"]}, "model.layers.1.mlp.up_proj"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"modules_to_save": ["norm"]}, "model.norm"),
        ({"trainable_token_indices": {"embed_tokens": [1]}}, "model.embed_tokens"),
        ({"trainable_token_indices": [1]}, "model.embed_tokens"),
    ],
)
def test_a_layer_that_was_replaced_is_named(settings, layer, tmp_path):
    paraminit.save(model := adapted(**settings), tmp_path)
    before = (tmp_path / "adapter_model.safetensors").read_bytes()
    model.get_base_model().set_submodule(layer, nn.Linear(2, 2))
    with pytest.raises(ValueError, match=f"'default' has no layer in {layer},"):
        paraminit.save(model, tmp_path)
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == before


def test_a_module_that_was_added_after_the_adapter_is_not_missed(tmp_path):
    model = adapted(target_modules=["q_proj"])
    model.get_base_model().extra = nn.ModuleDict({"q_proj": nn.Linear(2, 2)})
    paraminit.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "stock"))
    assert ours.keys() == stock.keys()


def test_the_wrapper_of_a_merged_model_is_refused(tmp_path):
    (model := adapted()).merge_and_unload()
    with pytest.raises(ValueError, match="save the model that the call returned"):
        paraminit.save(model, tmp_path)
