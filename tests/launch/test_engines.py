import json
import os

import pytest
import torch
import transformers

from paraminit import fingerprint
from tests.launch.running import (
    STEPS,
    TINY,
    ZERO,
    assert_exported_plainly,
    call_main,
    import_train,
    losses,
    printed_fingerprint,
    refusal,
    train,
)
from tests.oracle import llama
from tests.ranks import run_ranks

slow = pytest.mark.slow
ENGINES = [
    pytest.param(3, ["--engine", "fsdp2"], id="fsdp2"),
    pytest.param(4, ["--engine", "hsdp"], id="hsdp"),
    pytest.param(4, ["--engine", "fsdp2-tp"], id="fsdp2-tp"),
    pytest.param(2, ["--engine", "fsdp1"], id="fsdp1"),
    pytest.param(2, ["--engine", "ddp"], id="ddp"),
    pytest.param(2, ["--deepspeed", ZERO / "stage1.json"], id="zero1"),
    pytest.param(2, ["--deepspeed", ZERO / "stage2.json"], id="zero2"),
    pytest.param(3, ["--engine", "deepspeed"], id="zero3"),
    pytest.param(2, ["--deepspeed", ZERO / "stage3-offload.json"], id="zero3-offload"),
]


@pytest.mark.parametrize("engine", ["hsdp", "fsdp2-tp", "fsdp1", "ddp"])
def test_each_engine_starts_and_trains_as_one_process_would(engine, plain):
    output = train(2, *TINY, "--engine", engine, "--steps", STEPS)
    assert printed_fingerprint(output) == plain.fingerprint
    assert losses(output) == pytest.approx(plain.losses, abs=1e-4)


@slow
@pytest.mark.parametrize(("ranks", "engine"), ENGINES)
def test_each_engine_trains_resumes_and_exports_as_one_process_would(
    ranks, engine, plain, tmp_path
):
    flags = [*TINY, *engine, "--checkpoints", tmp_path / "saves"]
    first = train(ranks, *flags, "--steps", 3)
    assert printed_fingerprint(first) == plain.fingerprint
    assert "Equal to a plain build" in first

    second = train(ranks, *flags, "--steps", STEPS, "--export", tmp_path / "export")
    assert list(losses(second)) == [4, 5, 6]
    assert losses(first) | losses(second) == pytest.approx(plain.losses, abs=1e-4)
    assert_exported_plainly(tmp_path / "export", plain)


@slow
@pytest.mark.parametrize(("ranks", "engine"), ENGINES)
def test_bf16_stays_near_float32(ranks, engine, plain):
    output = train(ranks, *TINY, *engine, "--bf16", "--steps", 3)
    assert "Equal to a plain build" in output
    expected = {step: plain.losses[step] for step in (1, 2, 3)}
    assert losses(output) == pytest.approx(expected, abs=0.05)
    assert losses(output) != pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    "engine",
    ["fsdp2", *(pytest.param(e, marks=slow) for e in ("fsdp2-tp", "fsdp1", "ddp", "deepspeed"))],
)
def test_pretrained_weights_with_a_tie_come_out_as_they_went_in(engine, tmp_path):
    source = llama(vocab_size=257)
    source.save_pretrained(tmp_path / "in")
    flags = ["--weights", tmp_path / "in", "--export", tmp_path / "out", "--steps", 0]
    assert "Equal to a plain build" in train(2, "--engine", engine, *flags)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), source.state_dict(), atol=0, rtol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def test_a_pretrained_model_is_the_one_that_from_pretrained_gives(tmp_path):
    """Its config asks for a tie, which from_pretrained undoes since the stored tensors differ."""
    source = llama(vocab_size=257, tie_word_embeddings=False)
    source.save_pretrained(tmp_path)
    llama(vocab_size=257).config.save_pretrained(tmp_path)
    output = train(1, "--weights", tmp_path, "--steps", 1)
    assert printed_fingerprint(output) == fingerprint(source)


def test_a_pretrained_model_that_lacks_a_layer_is_refused(tmp_path):
    llama(vocab_size=257).save_pretrained(tmp_path)
    llama(vocab_size=257, num_hidden_layers=3).config.save_pretrained(tmp_path)
    message = refusal(1, "--weights", tmp_path)
    assert "has model.layers.2." in message


def spoil_one_weight():
    train = import_train()
    build = train.build_model

    def build_model(*arguments):
        model = build(*arguments)
        if os.environ["RANK"] == "1":
            model.lm_head.weight.detach().to_local()[0, 0] += 1e-6
        return model

    train.build_model = build_model


@slow
def test_a_tokenizer_and_a_text_of_ones_own_are_used(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"to": 0, "be": 1, "or": 299}, unk_token="to"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    flags = [*TINY, "--tokenizer", tmp_path, "--text", tmp_path / "text", "--steps", STEPS]
    (tmp_path / "text").write_text("to be " * 100)
    assert losses(train(1, *flags))[STEPS] < 4.5
    (tmp_path / "text").write_text("to be or " * 100)
    assert "has token 299, but the model knows only 256" in refusal(1, *flags)


def test_the_comparison_notices_one_wrong_value():
    assert "differ from a plain build" in refusal(2, *TINY, prepare=spoil_one_weight)


def pretend_there_is_one_gpu():
    import jobs

    fit = jobs._fit_ranks_to
    jobs._fit_ranks_to = lambda gpus: fit(1)


def test_ranks_without_a_gpu_leave_the_job(plain):
    flags = [*TINY, "--steps", STEPS]
    first, second = run_ranks(2, call_main, flags, pretend_there_is_one_gpu, backend=None)
    assert "1 GPU(s) for 2 ranks" in first
    assert losses(first) == pytest.approx(plain.losses, abs=1e-4)
    assert second == ""


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (1, ["--engine", "hsdp"], "--replicas 2 does not divide the 1 rank"),
        pytest.param(3, ["--engine", "fsdp2-tp", "--tp", 3], "2 key-value heads", marks=slow),
        (2, ["--batch-size", 1], "less than the 2 data ranks"),
        (1, ["--length", 10**7], "--length 10000000"),
        (1, ["--model", ZERO], "gives no transformers config"),
    ],
)
def test_bad_flags_are_named(ranks, flags, message):
    assert message in refusal(ranks, *TINY, *flags)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enabled": True}}, "--bf16"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps"),
        ({"optimizer": {"type": "Adam"}}, "Remove 'optimizer'"),
    ],
)
def test_a_deepspeed_config_may_not_contradict_the_flags(config, message, tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps(config))
    assert message in refusal(1, *TINY, "--deepspeed", tmp_path / "zero.json")
