"""Real checkpoints, fetched from the Hugging Face Hub, against `from_pretrained`."""

import pytest
import torch
import transformers

from paraminit import materialize, shard
from tests.loading.test_ranks import ZERO3, assert_partitions_same
from tests.oracle import assert_same, lazily, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed

slow = pytest.mark.slow
BERT = "google-bert/bert-base-uncased"


def compare(model_id, class_name, engine):
    cls = getattr(transformers, class_name)
    config = transformers.AutoConfig.from_pretrained(model_id)
    model = lazily(lambda: cls(config))
    if engine == "fsdp2":
        report = materialize(shard(model), weights=model_id)
    else:
        quick_deepspeed()
        report = materialize(model, weights=model_id, deepspeed=ZERO3)
    expected = cls.from_pretrained(model_id)
    new = [name for name in report.initialized if name in dict(expected.named_parameters())]
    if new:
        expected.classifier = plainly(lambda: cls(config)).classifier
    for name, parameter in expected.named_parameters():  # from_pretrained thaws frozen ones
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    (assert_same if engine == "fsdp2" else assert_partitions_same)(model, expected)
    return new


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp2", 3), ("zero3", 2)])
@pytest.mark.parametrize(
    ("model_id", "class_name"),
    [
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
        pytest.param("openai-community/gpt2", "GPT2LMHeadModel", marks=slow),
        pytest.param(BERT, "BertForPreTraining", marks=slow),
        pytest.param(BERT, "BertForSequenceClassification", marks=slow),
        pytest.param("google-t5/t5-small", "T5ForConditionalGeneration", marks=slow),
        pytest.param("google/vit-base-patch16-224", "ViTForImageClassification", marks=slow),
    ],
)
@pytest.mark.quick_cases("fsdp2")
def test_a_hub_model_equals_from_pretrained(model_id, class_name, engine, ranks):
    new = ["classifier.weight", "classifier.bias"] if "Sequence" in class_name else []
    assert run_ranks(ranks, compare, model_id, class_name, engine) == [new] * ranks


def test_a_revision_can_be_named():
    config = transformers.AutoConfig.from_pretrained("openai/whisper-tiny")
    model = lazily(lambda: transformers.WhisperModel(config))
    materialize(model, weights="openai/whisper-tiny@main", strict=True)
    expected = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    assert torch.equal(model.encoder.conv1.weight, expected.encoder.conv1.weight)
