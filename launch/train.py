"""Build or load a causal language model lazily, spread it over the ranks, and train it on text.

    torchrun --standalone --nproc-per-node 2 launch/train.py

docs/launching.md describes the engines, the launchers, and saving and resuming.
"""

import sys
from argparse import Namespace

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig

import paraminit
import startup
from corpus import Corpus
from jobs import Job, join_job
from models import construct, load_config
from options import in_terms_of_flags, parse_options
from saves import Saves, require_writable
from torch_trainer import TorchTrainer
from zero_trainer import ZeroTrainer


def build_model(config: PreTrainedConfig, job: Job, options: Namespace) -> nn.Module:
    """Every engine gets the same weights from the same seed."""
    torch.manual_seed(options.seed)
    with paraminit.InitContext(job.device, lazy=True):
        strict = options.recipe.materialize.strict
        model = construct(config, options.lora, options.pretrained, strict)
    batch = torch.zeros(-(-options.batch_size // job.data_ranks), options.length).long()
    inputs = {"input_ids": batch, "labels": batch, "use_cache": False}
    return paraminit.prepare(model, options.recipe, example_inputs=inputs)


def train(job: Job, options: Namespace) -> None:
    require_writable("--checkpoints", options.checkpoints)
    require_writable("--export", options.export)
    config = load_config(options.model)
    corpus = Corpus(options, config)
    saves = Saves(options, config, corpus, job)
    last_save = saves.find_last()

    kind, trainer = ZeroTrainer if options.engine == "deepspeed" else TorchTrainer, None
    with startup.measured(job, options):
        model = build_model(config, job, options)
        if paraminit.is_lazy(model):  # under AutoTP or AutoEP, until DeepSpeed has cut it
            trainer = kind(model, job, options)
    if options.compare and not last_save:
        startup.compare_with_plain_build(model, config, job, options)

    trainer = trainer or kind(model, job, options)
    torch.manual_seed(options.seed + 1 + job.data_rank)  # dropout differs where the data does
    done = saves.restore(last_save, trainer) if last_save else 0

    for step in range(done + 1, options.steps + 1):
        tokens, weight = corpus.next_batch(job.data_rank, job.data_ranks)
        for group in trainer.optimizer.param_groups:
            group["lr"] = options.lr * min(step / max(options.warmup, 1), 1)
        loss = trainer.step(tokens.to(job.device), weight)
        job.say(f"step {step:>3}  loss {job.mean(loss):.5f}")
        if options.checkpoints and (step % options.save_every == 0 or step == options.steps):
            saves.write(step, trainer)

    if options.export:
        paraminit.save(model, options.export)
        job.say(f"Exported to {options.export}")


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    if job := join_job(options):
        try:
            train(job, options)
        except (paraminit.ConfigError, paraminit.WeightsError) as error:
            sys.exit(in_terms_of_flags(str(error), options))
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
