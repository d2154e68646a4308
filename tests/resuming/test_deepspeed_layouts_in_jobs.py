"""Saves of DeepSpeed's layouts on the simulated GPUs: to and from FSDP2, and through `Trainer`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import Trainer

import paraminit
from paraminit import WeightsError
from paraminit.weights import open_weights
from tests.gpu import own_gpu, run_on_gpus
from tests.integrations.trainers.common import save_llama
from tests.ranks import run_ranks
from tests.resuming.jobs import Run
from tests.weights.common import contents

pytest.importorskip("deepspeed")
from tests.resuming import split_jobs as jobs
from tests.resuming.trainers import checkpoint_in, script, train, trainer_for


def to_fsdp2_and_back(folder):
    jobs.positions("autotp"), jobs.positions("autotp_of_4")
    jobs.train(engine := jobs.start("autotp", 2, "bf16"), 2)
    engine.save_checkpoint(folder / "deepspeed")
    state = jobs.whole_state("autotp", engine)

    model = fully_shard(jobs.LAYOUTS["llama"].plain(seed=1).to(own_gpu()))
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(UserWarning, match="scheduler"):
        paraminit.load(model, folder / "deepspeed", optimizer=optimizer)
    found = {kind: {} for kind in jobs.KINDS}
    for name, parameter in model.named_parameters():
        for kind, values in (optimizer.state[parameter] | {"master": parameter}).items():
            if kind in found:
                found[kind][name] = values.full_tensor().cpu()
    jobs.assert_same_state(found, state)
    paraminit.save(model, folder / "fsdp2", optimizer=optimizer)

    engine = jobs.start("autotp_of_4", 1, "bf16", seed=2)
    with pytest.warns(UserWarning, match="scheduler"):
        paraminit.load(engine, folder / "fsdp2", optimizer=engine.optimizer)
    jobs.assert_same_state(jobs.whole_state("autotp_of_4", engine), state)
    assert engine.device == own_gpu() and engine.global_steps == 2


@pytest.mark.slow
def test_autotp_resumes_under_fsdp2_and_that_under_another_degree(tmp_path):
    run_on_gpus(4, to_fsdp2_and_back, tmp_path, backend="nccl")


class SameBatches(Trainer):
    """Every rank takes the same batches, so that all layouts take the same steps."""

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 3, collate_fn=self.data_collator)


def through_trainer(folder, degree, checkpoint=None):
    """DeepSpeed remembers the degree that `Trainer` gave it, so each job needs new ranks."""
    settings = {"tensor_parallel": {"autotp_size": degree}} if degree > 1 else {}
    output = folder / ("unused" if checkpoint else "run")
    with script(enabled=checkpoint is not None) as said:
        job = trainer_for(Run("zero2"), folder / "base", output, SameBatches, deepspeed=settings)
        job.notes.is_on = False
        _, losses = train(job, checkpoint)
    assert job.model_wrapped.mp_world_size == degree
    return losses, said.restored()


@pytest.mark.slow
def test_trainer_resumes_an_autotp_run_under_other_degrees(tmp_path):
    def run(ranks, *arguments):
        return run_on_gpus(ranks, through_trainer, tmp_path, *arguments, backend="nccl")[0]

    save_llama(tmp_path / "base")
    (expected, _), checkpoint = run(2, 2), checkpoint_in(tmp_path / "run")
    assert run(2, 2, checkpoint) == (expected, [])
    for ranks, degree in ((2, 1), (4, 2)):
        losses, lines = run(ranks, degree, checkpoint)
        assert losses == pytest.approx(expected, rel=1e-4)
        assert "from ZeRO-2 with tensor parallelism of 2 on 2 ranks" in lines[0]


def with_frozen_parameters(folder, name, stage, target):
    def start(name, stage, seed):
        layout = jobs.LAYOUTS[name]
        model = layout.plain(seed=seed)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in key for part in ("o_proj", "layers.0.mlp")))
        return layout.start(stage, model=model)

    jobs.positions(name), jobs.positions(target)
    jobs.train(engine := start(name, stage, seed=0), 2)
    engine.save_checkpoint(folder)
    state, expected = jobs.whole_state(name, engine), jobs.train(engine, 2)
    engine = start(target, 1, seed=1)
    paraminit.load(engine, folder, optimizer=engine.optimizer)
    torch.testing.assert_close(
        jobs.whole_state(target, engine), state, rtol=0, atol=0, equal_nan=True
    )
    assert jobs.train(engine, 2) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [("autotp", 0, "llama"), ("autotp", 3, "autotp_of_4"), ("autoep", 2, "autoep_of_4")]
)
def test_frozen_parameters_come_along(case, tmp_path):
    run_ranks(4, with_frozen_parameters, tmp_path, *case)


class Sparse(nn.Module):
    def __init__(self, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.moe = MoE(8, nn.Linear(8, 8), 2, ep_size, min_capacity=8, use_rts=False)

    def forward(self, hidden):
        return self.moe(hidden)[0]


def with_experts_in_each_stage(folder):
    from deepspeed.pipe import LayerSpec, PipelineModule
    from deepspeed.utils import safe_get_full_fp32_param

    def stages(seed):
        torch.manual_seed(dist.get_rank())
        layers = [LayerSpec(Sparse, 2) for _ in range(2)]
        return PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")

    engine = jobs.Layout(stages).start(1, "bf16")
    engine.train_batch(iter([torch.rand(2, 1, 8, 8).bfloat16().unbind()]))
    engine.save_checkpoint(folder)
    found, own = contents(folder), f"deepspeed_experts.{dist.get_rank() % 2}."
    assert len(found) == 10
    for name, parameter in engine.module.named_parameters():
        whole = found[name.replace("deepspeed_experts.0.", own)]
        assert torch.equal(whole, safe_get_full_fp32_param(parameter)), name


@pytest.mark.slow
def test_a_pipeline_of_moe_layers_has_all_experts(tmp_path):
    run_ranks(4, with_experts_in_each_stage, tmp_path)


def in_bfloat16_at_stage_0(folder):
    jobs.train(engine := jobs.start("pipeline", 0, "bf16"), 2)
    engine.save_checkpoint(folder)
    expected, engine = jobs.train(engine, 2), jobs.start("pipeline", 0, "bf16", seed=1)
    with pytest.raises(KeyError):
        engine.load_checkpoint(folder)
    with paraminit.enable():
        engine.load_checkpoint(folder)
    assert jobs.train(engine, 2) == expected


@pytest.mark.slow
def test_a_pipeline_in_bfloat16_resumes_where_deepspeed_fails(tmp_path):
    run_ranks(4, in_bfloat16_at_stage_0, tmp_path)


def with_reversed_groups(folder):
    def start(name):
        def backwards(groups, lr):
            return torch.optim.AdamW(groups[0]["params"][::-1], lr=lr)

        return jobs.LAYOUTS[name].start(0, optimizer=backwards)

    jobs.train(engine := start("pipeline"), 1)
    engine.save_checkpoint(folder)
    engine = start("pipeline_of_4")
    with pytest.raises(WeightsError, match="numbers and no names"):
        paraminit.load(engine, folder, optimizer=engine.optimizer)


@pytest.mark.slow
def test_numbered_state_in_another_order_than_the_model_s_is_refused(tmp_path):
    run_ranks(4, with_reversed_groups, tmp_path)


def test_a_cut_that_is_not_the_map_s_is_refused(tmp_path):
    """AutoTP cuts a `Conv1D` by columns, and stores the map of a cut by rows."""
    from deepspeed.checkpoint.affine import contiguous_split_map

    maps = {r"^c_fc\.weight$": contiguous_split_map((4, 8), [2, 2], 0).to_dict()}
    for rank, shard in enumerate(torch.rand(4, 8).chunk(2, dim=1)):
        state = {"module": {"c_fc.weight": shard}, "buffer_names": [], "mp_world_size": 2}
        state["universal_checkpoint_info"] = {"affine_map": {"params": maps}}
        torch.save(state, tmp_path / f"mp_rank_0{rank}_model_states.pt")
    with pytest.raises(WeightsError, match=r"c_fc\.weight.*Conv1D"):
        open_weights(tmp_path)
