"""Checkpoints from the Hub, and libraries that only `make test-pretrained` installs."""

import functools
import shutil

import pytest
import torch
import transformers

from paraminit import is_lazy, materialize
from tests.oracle import assert_same, lazily, llama, plainly
from tests.ranks import run_ranks
from tests.weights.deferral.common import ENGINES, assert_loads_lazily

pytestmark = pytest.mark.slow

PUBLISHED = {
    # Its config ties two tensors that are stored with different values.
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", {"dtype": torch.float16}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"dtype": torch.bfloat16}),
    # Its norms have their old names, and the head is new.
    "google-bert/bert-base-uncased": ("AutoModelForSequenceClassification", {"num_labels": 3}),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", {}),
    "facebook/dinov2-small": ("AutoModel", {}),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        {"num_labels": 7, "ignore_mismatched_sizes": True},
    ),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", {}),
}


def load(name, **changes):
    cls, options = PUBLISHED[name]
    return getattr(transformers, cls).from_pretrained(name, **options | changes)


def check_published(name):
    # DeepSpeed gives all parameters the precision of its config.
    for engine, changes in (("fsdp2", {}), ("zero3", {"dtype": torch.float32})):
        plain = plainly(functools.partial(load, name, **changes))
        state = torch.get_rng_state()
        model = lazily(functools.partial(load, name, **changes))
        assert all(map(is_lazy, model.parameters())) and torch.equal(torch.get_rng_state(), state)
        with ENGINES[engine](model) as filled:
            assert_same(filled, plain)
        if plain.can_generate():
            assert model.generation_config == plain.generation_config


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_checkpoint_equals_its_plain_load_on_two_ranks(name):
    load(name)  # one download
    run_ranks(2, check_published, name)


@pytest.mark.parametrize("options", [{}, {"num_classes": 7, "in_chans": 1}])
def test_timm(options):
    timm = pytest.importorskip("timm")
    counters = 20 * 8  # of the batch norms, which are never lazy
    assert_loads_lazily(lambda: timm.create_model("resnet18.a1_in1k", True, **options), counters)


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    plain = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    plain.append(library.models.Dense(384, 16)).save(str(tmp_path))
    model, _ = assert_loads_lazily(lambda: library.SentenceTransformer(str(tmp_path), device="cpu"))
    assert (model.encode("a sentence") == plain.encode("a sentence")).all()


def bitsandbytes(**options):
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(**options)


def torchao():
    config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
    return transformers.TorchAoConfig(config)


QUANTIZERS = {
    "nf4": lambda: bitsandbytes(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8": lambda: bitsandbytes(load_in_8bit=True),
    "torchao": torchao,
}


@pytest.mark.parametrize("stored", [False, True], ids=["on load", "stored"])
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_quantized_model_is_exact_and_its_cost_reported(tmp_path, quantizer, stored):
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "whole")

    def load():
        options = {"quantization_config": QUANTIZERS[quantizer](), "device_map": "cpu"}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", **options)

    if stored:
        load().save_pretrained(tmp_path / "stored")

        def load():
            return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stored")

    plain, model = load(), lazily(load)
    whole = {name for name, tensor in model.named_parameters() if not is_lazy(tensor)}
    report = materialize(model)
    shutil.rmtree(tmp_path)
    tokens = torch.arange(8)[None]
    assert torch.equal(model(tokens).logits, plain(tokens).logits)
    for name in () if stored else whole:
        assert any(entry.name.startswith(name) for entry in report.slow), name
