"""transformers enters deepspeed.zero.Init by itself once ZeRO-3 TrainingArguments exist."""

import gc
import threading

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import deepspeed as setting

from paraminit import InitContext, fingerprint, materialize
from paraminit._compat import zero
from tests.launch.running import ZERO
from tests.oracle import assert_same, lazily, llama, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed


def zero3_arguments(folder):
    quick_deepspeed()
    return transformers.TrainingArguments(folder, deepspeed=str(ZERO / "stage3.json"), use_cpu=True)


def torch_state():
    classes = (nn.Module, nn.Linear, torch.Tensor, quick_deepspeed().zero.Init)
    owners = (*classes, torch, nn.init, nn.functional, transformers.LlamaForCausalLM)
    found = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    functions = {key: id(value) for key, value in found.items() if callable(value)}
    subclass_hook = vars(nn.Module).get("__init_subclass__")
    return functions, subclass_hook, torch.get_default_dtype(), getattr(setting, zero.SETTING)


def builders(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    # Under ZeRO-3, this one's constructor fills its position table on rank 0 alone.
    sinusoidal = transformers.DistilBertConfig(
        vocab_size=50, dim=8, n_heads=2, n_layers=1, hidden_dim=8, sinusoidal_pos_embds=True
    )
    sinusoidal.max_position_embeddings = 8
    return [
        lambda: transformers.AutoModelForCausalLM.from_config(config),
        lambda: transformers.AutoModelForCausalLM.from_pretrained(folder),
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        lambda: transformers.DistilBertModel(sinusoidal),
    ]


def build_after_arguments(folder):
    builds = builders(folder)
    plain = [plainly(build) for build in builds]
    generator = torch.get_rng_state()
    expected = [fingerprint(model) for model in plain]
    arguments = zero3_arguments(folder)
    config = arguments.hf_deepspeed_config.config
    before = torch_state()

    for build, reference in zip(builds, plain, strict=True):
        assert_same(plainly(InitContext()(build)), reference)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch_state() == before

    linear = nn.functional.linear
    for build, digest in zip(builds, expected, strict=True):
        lazy = lazily(build)
        materialize(lazy, deepspeed=config)
        for model in (lazy, plainly(InitContext(deepspeed=config)(build))):
            assert all(hasattr(parameter, "ds_tensor") for parameter in model.parameters())
            assert fingerprint(model) == digest
    nn.functional.linear = linear  # ZeRO-3 trains with one of its own
    assert torch_state() == before

    # Outside a block transformers still does as it did, which gives other weights.
    own = plainly(builds[0])
    assert own.lm_head.weight.numel() == 0
    assert fingerprint(own) != expected[0]


def test_from_config_and_from_pretrained_give_plain_weights_after_zero3_arguments(tmp_path):
    llama().save_pretrained(tmp_path)
    run_ranks(2, build_after_arguments, tmp_path, backend=None)


def nest(folder):
    deepspeed, config = quick_deepspeed(), llama().config
    with pytest.raises(RuntimeError, match="before the block"), InitContext():
        arguments = zero3_arguments(folder)
        transformers.LlamaForCausalLM(config)
    del arguments
    gc.collect()

    before = torch_state()[:3]
    with pytest.raises(RuntimeError, match="create TrainingArguments first"), InitContext():
        arguments = zero3_arguments(folder)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert torch_state()[:3] == before

    made_earlier = deepspeed.zero.Init()
    for make in (deepspeed.zero.Init, lambda: made_earlier):
        with pytest.raises(RuntimeError, match=r"InitContext\(deepspeed="), InitContext(), make():
            pass
    with InitContext(), deepspeed.zero.Init(enabled=False):
        nn.Linear(2, 2)
    assert torch_state()[:3] == before

    seen = []
    with InitContext(), InitContext():
        other = threading.Thread(target=lambda: seen.append(setting.is_deepspeed_zero3_enabled()))
        other.start()
        other.join()
        seen.append(setting.is_deepspeed_zero3_enabled())
    assert seen == [True, False]

    class BuildsItsOwnHead(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            with InitContext():
                self.head = nn.Linear(2, 2)

    with pytest.raises(RuntimeError, match="around the whole from_config"):
        BuildsItsOwnHead._from_config(config)
    with pytest.raises(RuntimeError, match="cannot be nested"), made_earlier, InitContext():
        pass
    del arguments
    gc.collect()
    assert_same(plainly(InitContext()(llama)), plainly(llama))


def test_any_other_way_into_zero_init_is_refused_and_leaves_torch_alone(tmp_path):
    run_ranks(1, nest, tmp_path, backend=None)


def private_names_exist():
    deepspeed = quick_deepspeed()
    assert getattr(setting, zero.SETTING) is None
    assert getattr(deepspeed.zero.partition_parameters, zero.INIT_DEPTH) == 0
    assert deepspeed.zero.partition_parameters.__name__ == zero.INIT_HOME
    assert setting.__name__ == zero.SETTING_HOME


def test_the_private_names_have_not_moved():
    run_ranks(1, private_names_exist, backend=None)
