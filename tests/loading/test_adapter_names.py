"""Each of an adapter's keys reaches its own tensor, and two keys for one tensor must agree."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import paraminit
from tests.oracle import llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = (nn.Parameter(torch.ones(2, 4, 4)) for _ in range(3))


def nested(seed, names=("up", "gate", "down")):
    """PEFT nests three wrappers, whose tensors have equal shapes."""
    torch.manual_seed(seed)
    targets = [f"experts.{name}" for name in names]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(nn.ModuleDict({"experts": Experts()}), config)


def resized(seed, folder):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    model = peft.get_peft_model(llama(), config)
    model.save_pretrained(folder, save_embedding_layers=True)
    return model


def assert_same_adapter(model, saved):
    theirs = saved.state_dict()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert trained and all(torch.equal(p, theirs[name]) for name, p in trained.items())


@pytest.mark.parametrize("strict", [None, False])
def test_several_target_parameters_of_one_module_get_their_own_values(tmp_path, strict):
    (saved := nested(0)).save_pretrained(tmp_path)
    model = nested(1)
    assert not paraminit.load(model, tmp_path, strict=strict).unused
    assert_same_adapter(model, saved)


def test_they_do_so_in_a_lazy_model(tmp_path):
    (saved := nested(0)).save_pretrained(tmp_path)
    with paraminit.InitContext(lazy=True):
        model = nested(1)
    paraminit.materialize(model, weights=[Experts().state_dict(prefix="experts."), tmp_path])
    assert_same_adapter(model, saved)


def test_an_adapter_for_another_parameter_of_the_module_is_refused(tmp_path):
    nested(0, ["up"]).save_pretrained(tmp_path)
    with pytest.raises(paraminit.WeightsError, match="target_parameters is"):
        paraminit.load(nested(1, ["gate"]), tmp_path)


def test_an_embedding_that_peft_saves_twice_loads(tmp_path):
    saved, model = resized(0, tmp_path / "saved"), resized(1, tmp_path / "other")
    assert not paraminit.load(model, tmp_path / "saved").unused
    assert_same_adapter(model, saved)


@pytest.mark.parametrize("strict", [None, False])
def test_two_keys_of_an_adapter_with_different_values_are_refused(tmp_path, strict):
    model, tensors = resized(0, tmp_path), load_file(tmp_path / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.modules_to_save.weight"] += 1
    with pytest.raises(paraminit.WeightsError, match=r"both stand for .*embed_tokens"):
        paraminit.load(model, tensors, strict=strict)
