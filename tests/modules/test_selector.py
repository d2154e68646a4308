import re
import sys

import pytest
import torch
import transformers as tf
from torch import nn

from paraminit.modules.selector import find_blocks, find_modules
from tests.ranks import run_ranks

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}


@pytest.fixture(autouse=True)
def on_meta():
    with torch.device("meta"):
        yield


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


class Unit(Holder):
    def __init__(self, **children):
        super().__init__(proj=nn.Linear(2, 2), **children)


def units(count):
    return nn.ModuleList(Unit() for _ in range(count))


def llama(layers=2):
    return tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=layers, **SIZES))


def t5():
    config = tf.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=3, num_decoder_layers=2)
    return tf.T5ForConditionalGeneration(config)


def unet():
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )


def flux():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=1, num_single_layers=2)


def with_lora(model, targets):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))


def staged():
    model = Holder(stages=nn.ModuleList(Holder(layers=units(count)) for count in (2, 3)))
    model._no_split_modules = ["Unit"]
    return model


def with_extra_layer():
    model = llama()
    model.extra = llama(1).model.layers[0]
    return model


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU())


def names(model, blocks=None):
    return [block.name for block in find_blocks(model, blocks)]


def stacks(model, blocks=None):
    return {block.stack: block.last + 1 for block in find_blocks(model, blocks)}


MODELS = {
    "llama": (llama, {"model.layers": 2}),
    "one layer": (lambda: llama(1), {"model.layers": 1}),
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=2)), {"transformer.h": 2}),
    "bert": (lambda: tf.BertModel(tf.BertConfig(num_hidden_layers=2)), {"encoder.layer": 2}),
    "t5": (t5, {"encoder.block": 3, "decoder.block": 2}),
    "vit": (lambda: tf.ViTModel(tf.ViTConfig(num_hidden_layers=2)), {"layers": 2}),
    "declared": (staged, {"stages": 5}),
    "stem": (lambda: tf.ResNetModel(tf.ResNetConfig(depths=[1] * 4)), {"encoder.stages": 4}),
    "extra layer": (with_extra_layer, {"model.layers": 2, "": 1}),
    "peft": (lambda: with_lora(llama(), ["q_proj"]), {"base_model.model.model.layers": 2}),
    "peft mlp": (lambda: with_lora(mlp(), ["0"]), {"base_model.model": 2}),
    "unet": (
        unet,
        {"down_blocks": 2, "up_blocks": 2, "mid_block.attentions": 1, "mid_block.resnets": 2},
    ),
    "flux": (flux, {"transformer_blocks": 1, "single_transformer_blocks": 2}),
    "experts": (
        lambda: Holder(layers=nn.ModuleList([Unit(experts=units(4))])),
        {"layers": 1},
    ),
    "torch": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 3),
        {"layers": 3},
    ),
    "mlp": (mlp, {"": 2}),
    "mlp head": (lambda: Holder(layers=units(2), head=mlp()), {"layers": 2}),
    "flat": (lambda: nn.Sequential(nn.Embedding(2, 2), *units(3), nn.Linear(2, 2)), {"": 3}),
    "halves": (
        lambda: nn.Sequential(Holder(layers=units(2)), Unit(layers=units(3))),
        {"0.layers": 2, "1.layers": 3},
    ),
    "lists of lists": (lambda: Holder(layers=nn.ModuleList([units(2), units(2)])), {"layers": 4}),
    "dict": (lambda: Holder(layers=nn.ModuleDict({"0": Unit(), "1": Unit()})), {"layers": 2}),
    "attributes": (lambda: Holder(block1=Unit(), block2=Unit(), head=Unit()), {"": 2}),
    "shared": (lambda: Holder(layers=nn.ModuleList([Unit()] * 3)), {"layers": 1}),
    "nothing repeated": (lambda: Holder(a=Unit(), b=nn.Sequential(nn.Linear(2, 2))), {}),
    "a layer": (lambda: nn.Linear(2, 2), {}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_blocks_are_found_unaided(kind):
    build, expected = MODELS[kind]
    model = build()
    assert stacks(model) == expected
    blocks = find_blocks(model)
    modules = [block.module for block in blocks]
    assert modules == [module for module in model.modules() if module in modules]
    for block in blocks:
        assert model.get_submodule(block.name) is block.module
        assert not isinstance(block.module, nn.ModuleList)
        assert [b for b in blocks if b.stack == block.stack][block.index] is block


@pytest.mark.parametrize(
    "blocks",
    [
        "LlamaDecoderLayer",
        "llama_decoder_layer",
        "block",
        "model.layers",
        "layers.*",
        "*.layers.[0-9]",
        r"layers\.\d+$",
        re.compile(r"layers\.\d"),
        nn.ModuleList,
        lambda module: hasattr(module, "self_attn"),
        lambda name, module: name[-1].isdigit(),
        ["layers.1", ("layers.0", "LlamaMLP")],
    ],
    ids=lambda value: str(value).partition(" at 0x")[0],
)
def test_every_spelling_selects_the_same_blocks(blocks):
    assert names(llama(), blocks) == ["model.layers.0", "model.layers.1"]


def test_parts_of_blocks_are_numbered_along_the_stack():
    assert names(llama(), "mlp") == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert stacks(llama(), "attention") == {"model.layers": 2}
    expected = {"down_blocks": 4, "up_blocks": 6, "mid_block.resnets": 2}
    assert stacks(unet(), "ResnetBlock2D") == expected


@pytest.mark.parametrize("blocks", ["decoder", "decoder.*", "decoder.block", "decoder.block.*"])
def test_one_stack_is_chosen_by_name(blocks):
    assert names(t5(), blocks) == ["decoder.block.0", "decoder.block.1"]


def test_a_shared_module_inside_a_block_is_not_a_block_too():
    shared = Unit()
    assert names(Holder(first=shared, second=Unit(inner=shared)), Unit) == ["second"]


@pytest.mark.parametrize("blocks", ["LlamaDecodrLayer", ["LlamaMLP", "LlamaDecodrLayer"]])
def test_a_misspelt_class_is_refused_with_the_nearest(blocks):
    with pytest.raises(ValueError, match=r"mean 'LlamaDecoderLayer'.*LlamaAttention, .*LlamaMLP"):
        find_blocks(llama(), blocks)


@pytest.mark.parametrize("blocks", [[], nn.Conv2d, lambda module: False, "layers.7", "(", ""])
def test_blocks_that_match_nothing_are_refused(blocks):
    with pytest.raises(ValueError, match=r"no module|not a valid"):
        find_blocks(llama(), blocks)


def test_a_number_is_not_a_selector():
    with pytest.raises(TypeError, match="not by 3"):
        find_blocks(llama(), 3)


def test_find_modules_keeps_nested_matches_and_knows_second_names():
    shared = nn.LayerNorm(2)
    model = Unit(inner=Unit(norm=shared), alias=shared)
    assert list(find_modules(model, Unit)) == ["", "inner"]
    assert find_modules(model, "norm") == {"inner.norm": shared}
    assert find_modules(model, "alias") == {"alias": shared}


def sharded_blocks():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    second, first = llama(), llama()
    layer = type(first.model.layers[0])
    fully_shard(second.model.layers[0])
    fully_shard(second)
    first = FullyShardedDataParallel(
        first, auto_wrap_policy=ModuleWrapPolicy({layer}), device_id=torch.device("cpu")
    )
    for model in (first, second):
        for blocks in (None, layer, "LlamaDecoderLayer", "model.layers.*"):
            assert stacks(model, blocks) == {"model.layers": 2}
            assert all(isinstance(block.module, layer) for block in find_blocks(model, blocks))


def test_sharding_does_not_change_the_blocks():
    run_ranks(1, sharded_blocks)


@pytest.mark.parametrize("blocks", [None, "layers.*.experts.*"])
def test_the_work_is_linear_in_the_size_of_the_model(blocks):
    def calls(layers, experts):
        model = Holder(layers=nn.ModuleList(Unit(experts=units(experts)) for _ in range(layers)))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            find_blocks(model, blocks)
        finally:
            sys.setprofile(None)
        return len(events)

    assert max(calls(40, 5), calls(5, 40)) < 9 * calls(5, 5)
