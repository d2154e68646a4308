"""The oracle for `enable()`: the same script on the same ranks, without the line."""

import contextlib
import logging
import logging.handlers
import os
import re
import warnings
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import paraminit
from paraminit import enable, engines, rng
from paraminit.ranks.dtensor import local
from tests.gpu import run_on_gpus
from tests.weights.deferral.common import counting_reads

WORDS = 131
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
TOKENS = torch.randint(3, WORDS, (16, 8), generator=torch.Generator().manual_seed(0))
# The rounding of the device's allocator, the rotary buffers and a few numbers for collectives.
SLACK = 24 << 10
rng.kernel_status()  # once, before the ranks are forked


def save_llama(folder, **options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **SIZES | options)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    names = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, WORDS))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


def rank():
    return int(os.environ["RANK"])


class Watch:
    """What a script notes about its run."""

    def __init__(self):
        self.losses, self.weights, self.fingerprints = [], {}, []
        self.peak = self.shard = None

    def ready(self, *models):
        """Call it when the models have been set up, before the first step."""
        self.note_peak()
        parts = [local(getattr(p, "ds_tensor", p)) for m in models for p in m.parameters()]
        self.shard = sum(part.nbytes for part in parts)
        self.fingerprints = [paraminit.fingerprint(model) for model in models]

    def note_peak(self):
        if self.peak is None:
            self.peak = torch.cuda.max_memory_allocated()

    def done(self, model):
        """Keeps this rank's part of the final weights."""
        engines.reshard(model.modules())
        for name, parameter in model.named_parameters():
            part = local(getattr(parameter, "ds_tensor", parameter))
            # ZeRO-3 pads its last partition with whatever was in memory.
            end = getattr(parameter, "ds_numel", None)
            end = end and max(end - rank() * part.numel(), 0)
            self.weights[name] = part.detach().flatten()[:end].cpu().clone()


class Outcome(NamedTuple):
    watch: Watch
    read: int
    lines: list
    warnings: list


def be_script(script, enabled, *args, **kwargs):
    os.environ["CI"] = "1"  # or TRL reports its use to the Hub
    logging.getLogger("paraminit").addHandler(log := logging.handlers.BufferingHandler(100))
    watch = Watch()
    with counting_reads() as sizes, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with enable() if enabled else contextlib.nullcontext():
            script(watch, *args, **kwargs)
    lines = [record.getMessage() for record in log.buffer]
    return Outcome(watch, sum(sizes), lines, [str(each.message) for each in caught])


def with_and_without(script, *args, **kwargs):
    """Returns each rank's outcome with the line, once it has been found equal to that without."""
    plain, ours = (run_on_gpus(2, be_script, script, on, *args, **kwargs) for on in (False, True))
    for theirs, own in zip(plain, ours, strict=True):
        assert theirs.watch.losses and own.watch.losses == theirs.watch.losses
        assert own.watch.fingerprints == theirs.watch.fingerprints
        assert theirs.watch.weights and theirs.read == 0
        torch.testing.assert_close(own.watch.weights, theirs.watch.weights, rtol=0, atol=0)
    return ours


def assert_each_rank_paid_for_its_part(outcomes, stored, *, parts=2, peak=True):
    """`stored` is the size of the files that the script loads."""
    for outcome in outcomes:
        assert 0 < outcome.read <= 1.05 * stored / parts
        assert not peak or outcome.watch.peak <= 1.05 * outcome.watch.shard + SLACK
    first, second = outcomes
    assert second.lines == []
    # Under DDP, a reference model goes to no engine.
    lines = [line for line in first.lines if parts > 1 or "does not shard it" not in line]
    logged = [re.fullmatch(LINE, line)["fingerprint"] for line in lines]
    assert sorted(logged) == sorted(first.watch.fingerprints[: len(logged)]) != []


LINE = (
    r"Filled \w+ in [\d.]+ s: .+B on each of 2 rank\(s\), fingerprint (?P<fingerprint>\w{16})\..*"
)


def size_of(folder):
    return os.path.getsize(f"{folder}/model.safetensors")
