"""`Trainer` and `Accelerator` under each engine, many jobs after each other on the same ranks."""

import contextlib
import logging
import logging.handlers
import os
import warnings
from typing import NamedTuple

import deepspeed  # noqa: F401  # once, before the ranks are forked
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_callback import PrinterCallback

import paraminit
from tests.integrations.trainers.common import TOKENS
from tests.resuming.jobs import SAVED_AT, STEPS, Running
from tests.zero import quick_deepspeed, zero_config

ENGINES = ("ddp", "zero0", "zero1", "zero2", "zero3", "fsdp1", "fsdp1-sharded")
ENGINES += ("fsdp2", "fsdp2-sharded")
ROWS = [{"input_ids": row, "labels": row} for row in torch.cat([TOKENS, TOKENS.flip(1)])[:24]]
BATCH = 6


class Said(NamedTuple):
    lines: list
    warnings: list

    def restored(self):
        return [line for line in self.lines if line.startswith("Restored")]


@contextlib.contextmanager
def script(enabled):
    """As a new process of the same job, with or without the line. Gives what it will have said."""
    quick_deepspeed()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    environment, said = dict(os.environ), Said([], [])
    logging.getLogger("paraminit").addHandler(log := logging.handlers.BufferingHandler(100))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with paraminit.enable() if enabled else contextlib.nullcontext():
                yield said
    finally:
        logging.getLogger("paraminit").removeHandler(log)
        said.lines.extend(record.getMessage() for record in log.buffer)
        said.warnings.extend(str(each.message) for each in caught)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
    dist.barrier(device_ids=[torch.cuda.current_device()])


def with_lora(model):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def fsdp_settings(engine):
    version = int(engine[4])
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=str(version))
    kind = "SHARDED_STATE_DICT" if engine.endswith("sharded") else "FULL_STATE_DICT"
    return version, {"state_dict_type": kind}


class Notes(TrainerCallback):
    """Takes the state as it is saved, or as it was resumed."""

    def __init__(self, trainer, run):
        self._trainer, self._run, self.state, self.is_on = trainer, run, None, True

    def on_train_begin(self, args, state, control, **_):
        if state.global_step:
            self._take(is_new=True)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == SAVED_AT:
            control.should_save = True
            self._take(is_new=False)

    def _take(self, is_new):
        model, optimizer = self._trainer.model_wrapped, self._trainer.optimizer.optimizer
        if self.is_on:
            self.state = Running(self._run, model, optimizer, is_new).state()


def trainer_for(run, base, output, kind=Trainer, adapt=None, batch=BATCH, **options):
    """Any number of ranks sees the same batches, in a schedule that decays."""
    usual = {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 1e-2, "weight_decay": 0.1}
    usual |= {"per_device_train_batch_size": batch // dist.get_world_size(), "optim": "adamw_torch"}
    usual |= {"bf16": run.precision == "bf16", "fp16": run.precision == "fp16"}
    usual |= {"disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
    usual |= {"max_grad_norm": 0.0, "save_strategy": "no", "ddp_find_unused_parameters": False}
    if run.engine.startswith("zero"):
        config = zero_config(int(run.engine[4]), stage3_param_persistence_threshold=100)
        config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        half = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "initial_scale_power": 9}}
        usual["deepspeed"] = config | half | options.pop("deepspeed", {})
    elif run.engine.startswith("fsdp"):
        version, settings = fsdp_settings(run.engine)
        usual |= {"fsdp": True, "fsdp_config": {"version": version, **settings}}
    arguments = TrainingArguments(str(output), **usual | options)
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if adapt or run.lora:
        model = (adapt or with_lora)(model)
    trainer = kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:BATCH])
    trainer.remove_callback(PrinterCallback)
    trainer.notes = Notes(trainer, run)
    trainer.add_callback(trainer.notes)
    return trainer


def train(trainer, checkpoint=None):
    """The state at the checkpoint's step, and the losses after it."""
    trainer.train(checkpoint and str(checkpoint))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer.notes.state, losses[SAVED_AT:]


def checkpoint_in(output):
    return output / f"checkpoint-{SAVED_AT}"
