"""Seeded random training scripts, each run on two GPUs with and without `enable()`.

A seed picks an engine, a trainer, a way to load a tiny Llama, and up to four of the things that
people do to a model before they train it. The script is Python source, so what a failure prints is
what ran. Both runs must give the same losses, weights, buffers and saved files, and the line must
not cost GPU memory.

    python -m tests.integrations.trainers.drawn FIRST STOP
"""

import argparse
import collections
import contextlib
import gc
import importlib
import io
import random
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from paraminit.integrations.trainers.wrappers import EnableState
from tests.gpu import run_on_gpus
from tests.integrations.trainers import scripts
from tests.integrations.trainers.common import SLACK, Watch, be_script, rank, save_llama

# DeepSpeed's engine imports this, which takes seconds. Here it happens before the ranks are forked.
importlib.import_module("deepspeed.compile.backend")

ENGINES = ("ddp", "fsdp1", "fsdp2", "zero2", "zero3", "fsdp1-efficient", "fsdp2-efficient")

# A script also has `folder`, `dtype`, `rank`, `has_the_line`, a `scratch` folder, and `seen`: a
# list of tensors and modules, whose values are compared after the training.
IMPORTS = """
import copy, torch
from deepspeed.runtime.zero import GatheredParameters
from peft import IA3Config, LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers import set_seed
"""

WEIGHTS = (
    "model.get_input_embeddings().weight",
    "body.norm.weight",
    "body.layers[0].mlp.up_proj.weight",
    "body.layers[1].self_attn.q_proj.weight",
)


class Script(NamedTuple):
    engine: str
    steps: tuple[str, ...]
    trainer: str = "accelerate_loop"
    dtype: torch.dtype = torch.float32
    is_tied: bool = False
    resumes: bool = False

    def __str__(self):
        settings = (f"{name}={value}" for name, value in self._asdict().items() if name != "steps")
        return "\n".join([f"# {', '.join(settings)}", *self.steps])


class Author:
    """Writes the steps of one script. Each method returns the source of one kind of step.

    Under ZeRO-3 it writes for `zero.Init`, and so gathers a weight before it touches the values.
    Or it forgets to, and `zero.Init` loses the write.
    """

    def __init__(self, chance, engine):
        self.pick, self.is_zero3 = chance.choice, engine == "zero3"
        self.has_adapter, self.task = False, "CAUSAL_LM"
        # A script that runs its model without gathering it keeps all its writes, so its plain twin
        # would be no oracle for a write that `zero.Init` loses. A script does one or the other.
        self.forgets_to_gather = self.is_zero3 and chance.choice(["to run", "to write"])

    def gathered(self, weight, source):
        if not self.is_zero3:
            return source
        return f"with GatheredParameters({weight}, modifier_rank=0):\n{indented(source)}"

    def written(self, weight, source):
        """Under ZeRO-3, only a write that is gathered with a `modifier_rank` takes effect."""
        if not self.is_zero3:
            return source
        without_modifier = f"with GatheredParameters({weight}):\n{indented(source)}"
        ways = [self.gathered(weight, source), without_modifier]
        return self.pick(ways + [source, source] * (self.forgets_to_gather == "to write"))

    def on_some_ranks(self, source):
        condition = self.pick([None, None, "rank == 0", "rank == 1"])
        return f"if {condition}:\n{indented(source)}" if condition else source

    def seed(self):
        return self.pick(["set_seed(7)", "set_seed(7 + rank)", "torch.manual_seed(rank)"])

    def load(self):
        usual = "AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)"
        on_gpu = "AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={'': rank})"
        dropout = "AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attention_dropout=0.1)"
        new = "AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)"
        new_head = (
            "AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, "
            "pad_token_id=0)"
        )
        # `zero.Init` refuses a device map, and its random weights are documented to be others.
        calls = [usual, dropout] if self.is_zero3 else [usual, dropout, on_gpu, new, new_head]
        if (call := self.pick(calls)) == new_head:
            self.task = "SEQ_CLS"
        return f"model = {call}\nbody = model.model"

    def reinitialise(self):
        weight = self.pick(WEIGHTS)
        write = self.pick(
            [
                "nn.init.normal_({0}, std=0.02)",
                "nn.init.trunc_normal_({0}, std=0.02)",
                "{0}.data.uniform_(-0.1, 0.1)",
                "{0}.data.mul_(0.5)",
                "{0}.data[-2:] = {0}.data[:-2].mean(0)",
                "{0}.data.add_(torch.randn_like({0}) * {0}.data.std())",
            ]
        )
        return self.written(weight, self.on_some_ranks(write.format(weight)))

    def reset_a_layer(self):
        call = self.pick(["mlp.down_proj.reset_parameters()", "apply(model._init_weights)"])
        layer = "body.layers[1]"
        return self.written(f"{layer}.parameters()", self.on_some_ranks(f"{layer}.{call}"))

    def replace_a_layer(self):
        return self.pick(
            [
                "body.layers[0].mlp.down_proj = nn.Linear(96, 64, dtype=model.dtype)",
                "body.norm = nn.LayerNorm(64, dtype=model.dtype)",
                "body.layers[1].mlp.up_proj.weight = body.layers[1].mlp.gate_proj.weight",
            ]
        )

    def resize(self):
        size, mean = self.pick([136, 140]), self.pick([False, True])
        return f"model.resize_token_embeddings({size}, mean_resizing={mean})"

    def cast(self):
        return self.pick(
            [
                "model.to(torch.bfloat16)",
                "model.float()",
                "model.half().to(dtype)",
                "model.to(rank)",
                "model.to(rank).cpu()",
                "for p in model.parameters():\n    p.data = p.data.to(torch.bfloat16).to(dtype)",
            ]
        )

    def freeze(self):
        return self.pick(
            [
                "model.get_input_embeddings().requires_grad_(False)",
                "body.layers[0].requires_grad_(False)",
                "model.gradient_checkpointing_enable({'use_reentrant': False})",
            ]
        )

    def buffer(self):
        value = self.pick(["torch.full((3,), float(rank))", "torch.randn(5)", "torch.arange(4)"])
        return self.pick(
            [
                f"body.register_buffer('extra', {value})",
                f"body.layers[0].register_buffer('extra', {value}, persistent=False)",
                self.on_some_ranks("body.rotary_emb.inv_freq.mul_(0.5)"),
            ]
        )

    def adapter(self):
        if self.has_adapter:
            self.has_adapter = False
            return "model = model.merge_and_unload().requires_grad_()"
        self.has_adapter = True
        config = self.pick(
            [
                "LoraConfig(r=4, {})",
                "LoraConfig(r=4, init_lora_weights=False, target_modules='all-linear', {})",
                "LoraConfig(r=4, init_lora_weights='gaussian', modules_to_save=['norm'], {})",
                "LoraConfig(r=4, use_dora=True, {})",
                "LoraConfig(r=4, init_lora_weights='pissa', {})",
                "IA3Config({})",
            ]
        )
        config = config.format(f"task_type={self.task!r}")
        base = self.pick(["model", "model", "prepare_model_for_kbit_training(model)"])
        return f"model = get_peft_model({base}, {config})"

    def copy(self):
        weight = self.pick(WEIGHTS)
        of_a_weight = self.gathered(weight, f"seen.append({weight}.detach().clone())")
        if self.is_zero3:  # where a copy of a module has empty parameters
            return of_a_weight
        return self.pick(
            [
                of_a_weight,
                "seen.append(copy.deepcopy(model).requires_grad_(False))",
                "seen.append(model)\nmodel, body = copy.deepcopy((model, body))",
                "body.layers[1].mlp = copy.deepcopy(body.layers[0].mlp)",
                "body.layers[1].mlp.load_state_dict(body.layers[0].mlp.state_dict())",
            ]
        )

    def save(self):
        source = self.pick(
            [
                "torch.save(model.state_dict(), scratch / 'early.pt')\n"
                "seen += torch.load(scratch / 'early.pt').values()",
                "model.save_pretrained(scratch)\n"
                "for file in sorted(scratch.glob('*.safetensors')):\n"
                "    seen += (each.clone() for each in load_file(file).values())",
            ]
        )
        return self.gathered("model.parameters()", self.on_some_ranks(source))

    def look(self):
        weight = self.pick(WEIGHTS)
        source = self.pick(
            [
                f"seen.append(torch.tensor({weight}.float().norm().item()))",
                f"seen.append(torch.tensor({weight}.detach().float().cpu().numpy()))",
                "seen.append(torch.rand(3))",
            ]
        )
        return self.gathered(weight, self.on_some_ranks(source))

    def evaluate(self):
        run = "model(torch.tensor([[3, 4, 5]], device=model.device)).logits"
        if not self.is_zero3:
            return self.on_some_ranks(f"with torch.no_grad():\n    seen.append({run})")
        source = f"with GatheredParameters(model.parameters()):\n    seen.append({run})"
        if self.forgets_to_gather == "to run":  # which fails plainly
            source = f"if has_the_line:\n    seen.append({run})\nelse:\n{indented(source)}"
        return f"model.to(rank, dtype)\nwith torch.no_grad():\n{indented(source)}"


def indented(source):
    return textwrap.indent(source, "    ")


def draw(seed):
    """Any seven seeds in a row cover all engines."""
    chance, engine = random.Random(seed), ENGINES[seed % len(ENGINES)]
    author = Author(chance, engine)
    kinds = [author.seed, author.reinitialise, author.reset_a_layer, author.replace_a_layer]
    kinds += [author.resize, author.cast, author.freeze, author.buffer, author.adapter]
    kinds += [author.copy, author.save, author.look, author.reinitialise, author.adapter]
    kinds += [author.evaluate]
    kinds += [author.evaluate, author.reinitialise] if author.is_zero3 else []
    steps = [author.seed(), author.load()]
    steps += [kind() for kind in chance.choices(kinds, k=chance.randint(1, 4))]
    return Script(
        engine,
        tuple(steps),
        trainer=chance.choice(["accelerate_loop", "accelerate_loop", "with_trainer"]),
        dtype=chance.choice([torch.float32, torch.bfloat16]),
        is_tied=chance.random() < 0.4,
        resumes=chance.random() < 0.15,
    )


class Notes(Watch):
    """Also the buffers, what the script has seen, the generators, and the GPU's memory."""

    def __init__(self):
        super().__init__()
        self.memory, self.seen = {}, []

    def ready(self, *models):
        gc.collect()
        self.memory["held before the first step"] = torch.cuda.memory_allocated()
        self.memory["peak before the first step"] = torch.cuda.max_memory_allocated()

    def done(self, model):
        self.memory["peak"] = torch.cuda.max_memory_allocated()
        super().done(model)
        self.weights |= {name: each.cpu().clone() for name, each in model.named_buffers()}
        self.weights["losses"] = torch.tensor(self.losses, dtype=torch.float64)
        self.weights["next draw on the host"] = torch.rand(2)
        self.weights["next draw on the GPU"] = torch.rand(2, device=rank()).cpu()
        for number, each in enumerate(self.seen):
            tensors = {"": each} if isinstance(each, torch.Tensor) else each.state_dict()
            for name, tensor in tensors.items():
                self.weights[f"seen[{number}]{name}"] = tensor.detach().cpu().clone()


def perform(watch, script, folder, output, resume):
    """On a rank. It leaves its notes on `watch`."""
    gc.freeze()  # so that a collection looks only at what the script makes
    transformers.logging.disable_progress_bar()
    notes = Notes()

    def load(folder, dtype):
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            names = {"folder": folder, "dtype": dtype, "rank": rank(), "scratch": Path(scratch)}
            exec(IMPORTS, names)
            names |= {"seen": notes.seen, "has_the_line": EnableState.is_enabled}
            exec(compile("\n".join(script.steps), "<script>", "exec"), names)
        model = names["model"]
        names.clear()
        return model

    saves = script.resumes and not resume
    options = {"resume": resume, "load": load}
    if script.trainer == "with_trainer":
        options |= {"save_strategy": "steps" if saves else "no"}
        if any("Classification" in step for step in script.steps):
            scripts.ROWS[:] = [row | {"labels": row["labels"][0] % 2} for row in scripts.ROWS]
    checkpoints = output if script.resumes or script.trainer == "with_trainer" else None
    train = getattr(scripts, script.trainer)
    with contextlib.redirect_stdout(io.StringIO()):  # `Trainer` prints each step
        train(notes, folder, checkpoints, script.engine, script.dtype, **options)
    watch.weights, watch.memory = notes.weights, notes.memory


class FailsPlainly(Exception):
    """The script does not run without the line, so there is nothing to compare with."""


def differences(script, folder):
    """What the line changes, in words. `folder` holds the checkpoint, tied if the script says."""
    with tempfile.TemporaryDirectory() as output:

        def run(enabled, resume):
            arguments = perform, enabled, script, folder, output, resume
            return [each.watch for each in run_on_gpus(2, be_script, *arguments, timeout=60)]

        try:
            if script.resumes:
                run(enabled=False, resume=False)
            plain = run(enabled=False, resume=script.resumes)
        except AssertionError as error:
            raise FailsPlainly(str(error)) from None
        try:
            ours = run(enabled=True, resume=script.resumes)
        except AssertionError as error:
            return [f"It fails only with the line: {error}"]
    return [
        f"Rank {number}: {difference}"
        for number, pair in enumerate(zip(plain, ours, strict=True))
        for difference in compare(*pair, has_loaded=number == 0 or "efficient" not in script.engine)
    ]


def compare(plain, ours, has_loaded):
    """Unless the plain rank `has_loaded` the checkpoint, it saw uninitialised memory."""
    names = [name for name in plain.weights | ours.weights if has_loaded or "seen" not in name]
    if unequal := [n for n in names if not same(plain.weights.get(n), ours.weights.get(n))]:
        unequal.sort(key=lambda name: name != "losses")
        yield f"{len(unequal)} of {len(names)} differ: {', '.join(unequal[:5])}"
    for name, size in plain.memory.items():
        if ours.memory[name] > size + SLACK:
            yield f"GPU memory, {name}: {ours.memory[name]} bytes with the line, {size} without"


def same(one, other):
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one more than the last seed")
    options, counts = parser.parse_args(), collections.Counter()
    if options.stop <= options.first:
        parser.error("stop must be greater than first")
    with tempfile.TemporaryDirectory() as root:
        folders = [save_llama(f"{root}/{tied}", tie_word_embeddings=tied) for tied in (False, True)]
        for seed in range(options.first, options.stop):
            script = draw(seed)
            try:
                found = differences(script, folders[script.is_tied])
            except FailsPlainly as error:
                verdict, details = "failed without the line", str(error).strip().splitlines()[-1:]
            else:
                verdict, details = ("differed", [str(script), *found]) if found else ("equal", [])
            counts[verdict] += 1
            print(f"Seed {seed} ({script.engine}): {verdict}", *details, sep="\n", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 1 if counts["differed"] or not counts["equal"] else 0


if __name__ == "__main__":
    # By its full name, since the ranks could not unpickle a function of `__main__`.
    from tests.integrations.trainers import drawn

    sys.exit(drawn.main())
