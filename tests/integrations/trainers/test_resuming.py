"""With the line, a checkpoint that stock code wrote resumes under another engine, on more ranks."""

import itertools

import pytest
import torch
from transformers import Trainer, set_seed

import paraminit
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import TOKENS, be_script, rank
from tests.integrations.trainers.scripts import (
    ROWS,
    accelerator_for,
    arguments_for,
    causal_lm,
    train,
)
from tests.integrations.trainers.test_scripts import with_lora
from tests.resuming.common import layers
from tests.resuming.common import train as train_layers
from tests.zero import start_engine, zero_config

slow = pytest.mark.slow
ENGINES = ("ddp", "fsdp1", "fsdp2", "fsdp2-sharded", "zero0", "zero2", "zero3")
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def with_trainer(watch, folder, output, engine, load=causal_lm, resume=False, batch=6, **options):
    """Two ranks and three see the same batches, in a schedule that decays."""
    each = batch // int(torch.distributed.get_world_size())
    fsdp = SHARDED if engine.endswith("sharded") else None
    options |= {"max_steps": 4, "per_device_train_batch_size": each, "weight_decay": 0.1}
    if engine.startswith("zero"):
        auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
        engine, options["deepspeed"] = "", zero_config(int(engine[4])) | auto
    arguments = arguments_for(watch, output, engine, torch.float32, fsdp=fsdp, **options)
    set_seed(0)
    trainer = Trainer(load(folder, torch.float32), arguments, train_dataset=(ROWS * 2)[:24])
    train(watch, trainer, resume)


def first_rank(ranks, script, enabled, *args, **kwargs):
    return run_on_gpus(ranks, be_script, script, enabled, *args, backend="nccl", **kwargs)[0]


def assert_goes_on(script, llama, output, before, after, **options):
    unbroken = first_rank(2, script, False, llama, output, before, **options)
    resumed = first_rank(3, script, True, llama, output, after, resume=True, **options)
    assert resumed.watch.losses[-2:] == pytest.approx(unbroken.watch.losses[2:], abs=1e-4)
    assert not [each for each in resumed.warnings if "anew" in each or "global batch" in each]
    return [line for line in resumed.lines if line.startswith("Restored")]


def pairs(*quick):
    return [
        pytest.param(*pair, marks=() if pair in quick else slow)
        for pair in itertools.product(ENGINES, ENGINES)
    ]


def is_left_to_stock(before, after):
    return {before, after} <= {"fsdp1", "fsdp2"} or before == after not in ("zero2", "zero3")


@pytest.mark.parametrize(("before", "after"), pairs(("zero3", "fsdp2")))
def test_trainer_goes_on_with_the_same_losses(before, after, llama, tmp_path):
    lines = assert_goes_on(with_trainer, llama, tmp_path, before, after)
    assert len(lines) == (0 if is_left_to_stock(before, after) else 1)


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [("zero3", "ddp"), ("fsdp2", "zero3"), ("ddp", "fsdp1"), ("zero2", "zero3")],
)
def test_so_do_adapters(before, after, llama, tmp_path):
    assert assert_goes_on(with_trainer, llama, tmp_path, before, after, load=with_lora)


@slow
def test_another_global_batch_is_told_of_once(llama, tmp_path):
    first_rank(2, with_trainer, False, llama, tmp_path, "ddp")
    outcomes = run_on_gpus(
        3,
        be_script,
        with_trainer,
        True,
        llama,
        tmp_path,
        "ddp",
        resume=True,
        batch=3,
        backend="nccl",
    )
    (told,) = [each for outcome in outcomes for each in outcome.warnings if "global batch" in each]
    assert "batch of 6, and this run has 3" in told and "seen again" in told


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def with_accelerate(watch, folder, output, engine, resume=False):
    fsdp = SHARDED if engine.endswith("sharded") else {}
    accelerator = accelerator_for(watch, engine, torch.float32, **fsdp)
    if engine.startswith("zero"):  # which would clip by default, as the other engines do not
        accelerator.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0.0
    model = causal_lm(folder, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    accelerator.step_scheduler_with_optimizer = False  # or it would step once for each rank
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(steps := Counter())
    if resume:
        accelerator.load_state(output)
    while steps.count < 4:
        batch = TOKENS[2 * steps.count :][:6].to(accelerator.device)
        tokens = batch.chunk(accelerator.num_processes)[rank()]
        accelerator.backward(loss := model(tokens, labels=tokens).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        watch.losses.append(accelerator.reduce(loss.detach(), "mean").item())
        steps.count += 1
        if steps.count == 2 and not resume:
            accelerator.save_state(output)


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [("ddp", "zero3"), ("zero3", "zero2"), ("zero2", "fsdp1"), ("fsdp2-sharded", "ddp")],
)
def test_load_state_goes_on_with_the_same_losses(before, after, llama, tmp_path):
    (line,) = assert_goes_on(with_accelerate, llama, tmp_path, before, after)
    assert "the scheduler" in line


def with_deepspeed_alone(watch, folder):
    def start(stage, seed):
        return start_engine(layers(seed), zero_config(stage), torch.optim.AdamW)

    train_layers(engine := start(2, seed=0), None)
    engine.save_checkpoint(folder, "last", {"epoch": range(7)})
    expected = train_layers(engine, None)
    for stage, tag in ((2, None), (3, None), (0, "last")):
        path, client_state = (engine := start(stage, seed=1)).load_checkpoint(folder, tag)
        assert path == f"{folder}/last/mp_rank_00_model_states.pt" and engine.global_steps == 2
        assert client_state["epoch"] == range(7) and "module" not in client_state
        torch.testing.assert_close(train_layers(engine, None), expected)
    paraminit.save(engine, folder / "ours", optimizer=engine.optimizer)
    engine = start(1, seed=1)
    assert engine.load_checkpoint(folder, "ours") == (f"{folder}/ours", {})
    assert engine.global_steps == 4


def test_load_checkpoint_takes_another_stage_and_leaves_its_own_to_deepspeed(tmp_path):
    lines = first_rank(2, with_deepspeed_alone, True, tmp_path).lines
    moves = [line.partition(", from ")[2] for line in lines if line.startswith("Restored")]
    pairs = ((2, 3), (2, 0), (0, 1))
    assert moves == [f"ZeRO-{a} on 2 ranks onto ZeRO-{b} on 2 ranks." for a, b in pairs]
