"""Training scripts for Accelerate and `Trainer`, as users write them. None mentions paraminit."""

import os

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from tests.integrations.trainers.common import TOKENS, rank

deepspeed = pytest.importorskip("deepspeed")

STEPS, SAVED_AT = 3, 2


def zero_config(watch, stage, auto):
    """The engine goes on to allocate its optimizer's state, so the peak is noted before that."""
    construct = deepspeed.DeepSpeedEngine._configure_distributed_model

    def noting(*args):
        watch.note_peak()
        construct(*args)

    deepspeed.DeepSpeedEngine._configure_distributed_model = noting
    zero = {"stage": stage, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    return {"zero_optimization": zero, "bf16": {"enabled": auto}, **batch}


def launch_with_fsdp(engine):
    """What `accelerate launch` exports. Returns the version, and whether rank 0 alone loads."""
    version, efficient = int(engine[4]), engine.endswith("efficient")
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=str(version))
    os.environ.update(FSDP_CPU_RAM_EFFICIENT_LOADING=str(efficient))
    return version, efficient


def causal_lm(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def accelerator_for(watch, engine, dtype, mixed="no", **fsdp):
    if engine.startswith("fsdp"):
        version, efficient = launch_with_fsdp(engine)
        if version == 1:
            fsdp |= {"use_orig_params": True, "sync_module_states": efficient}
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=version,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=efficient,
            **fsdp,
        )
        return Accelerator(fsdp_plugin=plugin, mixed_precision=mixed)
    if engine.startswith("zero"):
        config = zero_config(watch, int(engine[4]), dtype == torch.bfloat16)
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    return Accelerator(mixed_precision=mixed)


def accelerate_loop(
    watch, folder, output, engine, dtype=torch.float32, resume=False, load=causal_lm, **options
):
    accelerator = accelerator_for(watch, engine, dtype, **options)
    set_seed(0)
    model = load(folder, dtype).train()
    trainable = [p for p in model.parameters() if p.requires_grad]
    foreach = False if "ignored_modules" in options else None  # it takes all DTensors or none
    optimizer = torch.optim.AdamW(trainable, lr=1e-2, foreach=foreach)
    model, optimizer = accelerator.prepare(model, optimizer)
    watch.ready(model)
    if resume:
        accelerator.load_state(output)
    for step in range(SAVED_AT if resume else 0, STEPS):
        tokens = TOKENS[4 * step + 2 * rank() :][:2].to(accelerator.device)
        is_classifier = "Classification" in type(accelerator.unwrap_model(model)).__name__
        loss = model(tokens, labels=tokens[:, 0] % 2 if is_classifier else tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        watch.losses.append(loss.item())
        if output and step + 1 == SAVED_AT:
            accelerator.save_state(output)
    watch.done(model)


def arguments_for(watch, output, engine, dtype, kind=TrainingArguments, fsdp=None, **options):
    if engine.startswith("fsdp"):
        version, efficient = launch_with_fsdp(engine)
        config = {"version": version, "cpu_ram_efficient_loading": efficient, **(fsdp or {})}
        options |= {"fsdp": True, "fsdp_config": config}
    elif engine.startswith("zero"):
        options["deepspeed"] = zero_config(watch, int(engine[4]), "auto")
        options["bf16"] = dtype == torch.bfloat16
    usual = {"max_steps": STEPS, "save_steps": SAVED_AT, "logging_steps": 1, "bf16": False}
    usual |= {"learning_rate": 1e-2, "per_device_train_batch_size": 2, "disable_tqdm": True}
    return kind(str(output), report_to="none", **usual | options)


def train(watch, trainer, resume=False, second=()):
    class Ready(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            watch.ready(trainer.model, *second)

    trainer.add_callback(Ready())
    trainer.train(f"{trainer.args.output_dir}/checkpoint-{SAVED_AT}" if resume else None)
    watch.losses += [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    watch.done(trainer.model)


ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def with_trainer(
    watch, folder, output, engine, dtype=torch.float32, resume=False, load=causal_lm, **options
):
    arguments = arguments_for(watch, output, engine, dtype, **options)
    set_seed(0)
    train(watch, Trainer(load(folder, dtype), arguments, train_dataset=ROWS), resume)
