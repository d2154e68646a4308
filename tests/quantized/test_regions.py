"""A lazy 4-bit weight in one process, beside bitsandbytes' own."""

import copy
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import paraminit
from paraminit import InitContext, tape
from paraminit.tape import four_bit
from tests.integrations.trainers.common import TOKENS
from tests.oracle import lazily, plainly
from tests.quantized import jobs
from tests.quantized.jobs import as_bytes
from tests.weights.deferral.common import counting_reads

STORAGES = [torch.uint8, torch.bfloat16, torch.float16, torch.float32]


def layer_of(rows, columns, dtype=torch.bfloat16, blocksize=64, **options):
    layer = bnb.nn.Linear4bit(columns, rows, bias=False)
    values = torch.randn(rows, columns).to(dtype)
    values[0, : columns // 2] = 0  # a block may have no scale
    layer.weight = bnb.nn.Params4bit(values, blocksize=blocksize, module=layer, **options).to("cpu")
    return layer


def assert_same_bytes(ours, theirs):
    torch.testing.assert_close(as_bytes(ours.state_dict()), as_bytes(theirs.state_dict()))


@given(
    rows=st.integers(1, 40),
    eighths=st.integers(1, 20),
    options=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(STORAGES[1:]),
            "blocksize": st.sampled_from([64, 128]),
            "quant_type": st.sampled_from(["nf4", "fp4"]),
            "compress_statistics": st.booleans(),
            "quant_storage": st.sampled_from(STORAGES),
        }
    ),
    data=st.data(),
)
def test_any_run_of_codes_and_then_the_scales_are_bitsandbytes_own(rows, eighths, options, data):
    def build():
        return layer_of(rows, 8 * eighths, **options)

    plain, lazy = plainly(build), lazily(build)
    start = data.draw(st.integers(0, len(plain.weight) - 1))
    run = slice(start, data.draw(st.integers(start + 1, len(plain.weight))))
    out = torch.empty_like(plain.weight.data[run])
    with mock.patch.object(four_bit, "CHUNK", 256):
        tape.source_of(lazy.weight).read((run, slice(0, 1)), out)
        assert torch.equal(out.view(torch.uint8), plain.weight.data[run].view(torch.uint8))
        assert paraminit.is_lazy(lazy)
        paraminit.materialize(lazy)
    assert type(lazy.weight) is bnb.nn.Params4bit
    assert type(lazy.quant_state.absmax) is torch.Tensor
    assert_same_bytes(lazy, plain)


def test_an_odd_number_of_elements_is_padded_as_plainly():
    lazy = lazily(lambda: layer_of(7, 19))
    paraminit.materialize(lazy)
    assert_same_bytes(lazy, plainly(lambda: layer_of(7, 19)))


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        lambda layer: layer.to("cpu"),
        lambda layer: torch.chunk(layer.weight, 2)[0].quant_state and layer,
        lambda layer: layer.state_dict() and layer,
    ],
)
def test_a_use_before_the_fill_changes_nothing(use):
    def build():
        return layer_of(16, 24, quant_storage=torch.bfloat16)

    lazy = use(lazily(build))
    paraminit.materialize(lazy)
    assert_same_bytes(lazy, use(plainly(build)))


def test_a_blocks_dtype_leaves_the_codes_alone():
    def build():
        return nn.Sequential(layer_of(16, 24, quant_storage=torch.bfloat16), nn.LayerNorm(16))

    torch.manual_seed(0)
    with InitContext(dtype=torch.float16):
        model = build()
    torch.manual_seed(0)
    assert_same_bytes(model[0], build()[0])
    assert model[1].weight.dtype == torch.float16


def test_values_are_not_loaded_over_8_bit_codes(llama):
    config = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config)
    with pytest.raises(paraminit.WeightsError, match="is in bitsandbytes' 8 bits"):
        paraminit.load(model, llama)


def test_ranks_can_tell_recordings_of_other_kinds_apart():
    kinds = [{"quant_type": "nf4"}, {"quant_type": "fp4"}, {"quant_type": "fp4", "blocksize": 128}]
    layers = [lazily(lambda kind=kind: layer_of(16, 24, **kind)) for kind in kinds]
    assert len({tape.History(layer.weight).digest() for layer in layers}) == len(kinds)


@pytest.mark.parametrize("is_published", [False, True], ids=["16 bits", "4 bits"])
def test_from_pretrained_stays_lazy_in_a_block_and_under_the_line(is_published, llama, tmp_path):
    folder, options, plain = llama, {}, jobs.load(llama, {})
    if is_published:
        plain.save_pretrained(folder := tmp_path)
        plain = jobs.load(folder, options := None)
    with paraminit.enable(), counting_reads() as sizes:
        enabled = jobs.load(folder, options)
        assert all(map(paraminit.is_lazy, enabled.parameters())) and sum(sizes) < 8192
        assert torch.equal(enabled.train()(TOKENS).logits, plain.train()(TOKENS).logits)
    in_a_block = lazily(lambda: jobs.load(folder, options))
    assert all(map(paraminit.is_lazy, in_a_block.parameters()))
    paraminit.materialize(in_a_block)
    assert_same_bytes(enabled, plain)
    assert_same_bytes(in_a_block, plain)
