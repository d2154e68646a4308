import contextlib
import io
import os
import runpy
import sys

import pytest
import torch
import transformers

from paraminit import fingerprint
from tests.launch.running import LAUNCH, ZERO, printed_fingerprint
from tests.oracle import llama
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed

ZERO3 = ["--deepspeed", ZERO / "stage3.json"]
ENGINES = [
    pytest.param(ZERO3, id="zero3"),
    pytest.param(["--deepspeed", ZERO / "stage2.json"], id="zero2", marks=pytest.mark.slow),
    pytest.param([], id="ddp", marks=pytest.mark.slow),
]


def run_example(name, flags):
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    quick_deepspeed()
    sys.argv = [name, *map(str, flags)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(str(LAUNCH / "examples" / name), run_name="__main__")
    if "trainer" in names:
        engine = names["trainer"].model_wrapped
        losses = [entry["loss"] for entry in names["trainer"].state.log_history if "loss" in entry]
    else:
        engine, losses = names["model"], names["losses"]
    return printed_fingerprint(output.getvalue()), names["config"], type(engine).__name__, losses


def check_example(name, flags):
    """Returns the fingerprint that the example started from, and its config."""
    first, second = run_ranks(2, run_example, name, flags, backend=None)
    digest, config, engine, losses = first
    assert digest == second[0]
    assert engine == ("DeepSpeedEngine" if "--deepspeed" in flags else "DistributedDataParallel")
    assert len(losses) == 5
    assert losses[-1] < losses[0] - 0.3
    return digest, config


def plain_fingerprint(config):
    torch.manual_seed(42)
    return fingerprint(transformers.LlamaForCausalLM(config))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_trainer_starts_from_plain_weights_and_saves_a_whole_model(engine, tmp_path):
    digest, config = check_example("with_trainer.py", [*engine, "--output", tmp_path])
    assert digest == plain_fingerprint(config)
    assert fingerprint(transformers.LlamaForCausalLM.from_pretrained(tmp_path)) != digest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_trainer.py", "with_accelerate.py"])
def test_the_examples_start_from_pretrained_weights(name, tmp_path):
    source = llama(vocab_size=257)
    source.save_pretrained(tmp_path / "in")
    flags = [*ZERO3, "--weights", tmp_path / "in"]
    flags += ["--output", tmp_path / "out"] if "trainer" in name else []
    assert check_example(name, flags)[0] == fingerprint(source)


@pytest.mark.parametrize("engine", ENGINES)
def test_accelerate_starts_from_plain_weights(engine):
    digest, config = check_example("with_accelerate.py", engine)
    assert digest == plain_fingerprint(config)
