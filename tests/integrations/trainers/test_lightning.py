"""Lightning's Trainer and Fabric on two GPUs, with and without `paraminit.enable()`."""

import os

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.integrations.trainers.common import (
    TOKENS,
    assert_each_rank_paid_for_its_part,
    rank,
    size_of,
    with_and_without,
)
from tests.integrations.trainers.scripts import SAVED_AT, STEPS, causal_lm

lightning = pytest.importorskip("lightning")

MLP = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}


def parallelize(model, mesh):
    for layer in model.model.layers:
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(layer.mlp, mesh["tensor_parallel"], MLP)
        else:
            fully_shard(layer, mesh=mesh["data_parallel"])
    if mesh["data_parallel"].size() > 1:
        return fully_shard(model, mesh=mesh["data_parallel"])
    return model.to(mesh.device_type)  # Fabric leaves the layers that are not split where they are


def strategy_for(strategies, name, *parallelize):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # as torchrun does
    if name == "fsdp1":
        return strategies.FSDPStrategy(auto_wrap_policy={LlamaDecoderLayer})
    if name in ("fsdp2", "tensor-parallel"):
        sizes = (2, 1) if name == "fsdp2" else (1, 2)
        return strategies.ModelParallelStrategy(*parallelize, *sizes)
    return name


def batch(step, strategy):
    return TOKENS[4 * step + 2 * rank() * (strategy != "tensor-parallel") :][:2]


def with_trainer(watch, folder, output, strategy, resume=False):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = causal_lm(folder, torch.float32).train()

        def configure_model(self):
            if self.device_mesh is not None:
                parallelize(self.model, self.device_mesh)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-2, foreach=False)

        def on_fit_start(self):
            watch.ready(self.trainer.model)

        def training_step(self, _):
            tokens = batch(self.global_step, strategy).to(self.device)
            loss = self.model(tokens, labels=tokens).loss
            watch.losses.append(loss.item())
            return loss

        def on_train_epoch_end(self):
            if self.global_step == SAVED_AT:
                self.trainer.save_checkpoint(output / "saved")

        def on_train_end(self):
            watch.done(self)

    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=2,
        strategy=strategy_for(lightning.pytorch.strategies, strategy),
        max_steps=STEPS,
        barebones=True,
    )
    trainer.fit(Module(), [0], ckpt_path=output / "saved" if resume else None)


def with_fabric(watch, folder, output, strategy, resume=False):
    chosen = strategy_for(lightning.fabric.strategies, strategy, parallelize)
    fabric = lightning.Fabric(accelerator="cuda", devices=2, strategy=chosen)
    fabric.launch()
    model = fabric.setup_module(causal_lm(folder, torch.float32).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    state = {"model": model, "optimizer": (optimizer := fabric.setup_optimizers(optimizer))}
    watch.ready(model._forward_module)
    if resume:
        fabric.load(output / "saved", state)
    for step in range(SAVED_AT if resume else 0, STEPS):
        tokens = batch(step, strategy).to(fabric.device)
        fabric.backward(loss := model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        watch.losses.append(loss.item())
        if step + 1 == SAVED_AT:
            fabric.save(output / "saved", state)
    watch.done(model)


QUICK = {(with_trainer, "fsdp2"), (with_fabric, "tensor-parallel")}


@pytest.mark.parametrize(
    ("script", "strategy"),
    [
        pytest.param(script, name, marks=() if (script, name) in QUICK else pytest.mark.slow)
        for script in (with_trainer, with_fabric)
        for name in ("fsdp2", "tensor-parallel", "fsdp1", "ddp")
    ],
)
def test_training_saving_and_resuming_are_the_scripts_own(script, strategy, llama, tmp_path):
    first = with_and_without(script, llama, tmp_path, strategy)
    parts = {"ddp": 1, "tensor-parallel": 1.25}.get(strategy, 2)  # only the MLPs are split
    peak = strategy not in ("ddp", "fsdp1")
    assert_each_rank_paid_for_its_part(first, size_of(llama), parts=parts, peak=peak)
    resumed = with_and_without(script, llama, tmp_path, strategy, resume=True)
    assert resumed[0].watch.losses == first[0].watch.losses[SAVED_AT:]
