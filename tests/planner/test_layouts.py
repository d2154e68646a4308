import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as styles

import paraminit
from paraminit import plan
from paraminit.recipe import checks
from paraminit.simulate.kernels import as_on_a_gpu
from tests.oracle import lazily
from tests.planner import measure, on_gpus
from tests.ranks import run_ranks
from tests.recipe import layouts
from tests.recipe.test_layouts import degrees
from tests.zero import zero_config

TOKENS = torch.zeros(2, 64, dtype=torch.long)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
QUICK = [["fused attention and dropout"], ["tp and ep checkpointed", "pp and ep checkpointed"]]
ALL = [list(on_gpus.ENGINES), list(on_gpus.LAYOUTS)]


@pytest.mark.parametrize("names", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in ALL)])
def test_plans_made_without_a_gpu_are_within_a_tenth_of_its_allocations(names):
    assert on_gpus.planned_over_measured(names) == pytest.approx(dict.fromkeys(names, 1), abs=0.1)


def activations(build, device, length, config=None):
    tokens = torch.zeros(1, length, dtype=torch.long)
    result = plan(build, config, world_size=2, example_inputs=tokens, device=device)
    return result.per_rank_bytes["activations"], " ".join(result.notes)


def test_a_gpus_attention_keeps_no_score_matrices_where_a_fused_kernel_takes_it():
    def build():
        return layouts.causal("llama", attention_dropout=0.1)

    def growth(device, config):
        (short, _), (long, notes) = (activations(build, device, n, config) for n in (512, 2048))
        return round(long / short), "No fused kernel" in notes

    half = {"sharding": {"param_dtype": "bf16"}}
    assert growth("cuda", half) == (4, False)
    assert growth("cuda", None) == (15, True)  # grouped queries in float32
    assert growth("cpu", half) == (15, False)


def test_real_tensors_get_the_cpus_kernels_during_and_after_a_plan_for_a_gpu():
    def results():
        torch.manual_seed(0)
        x = nn.functional.dropout(torch.randn(1, 2, 8, 4), 0.5)
        return nn.functional.rms_norm(nn.functional.scaled_dot_product_attention(x, x, x), [4])

    before = results()
    with as_on_a_gpu(set()):
        assert torch.equal(results(), before)
    assert torch.equal(results(), before)


def test_stock_checkpoint_wrappers_count():
    def wrapped():
        model = layouts.llama()
        model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
        return model

    ours = activations(layouts.llama, "cpu", 64, {"checkpointing": True})
    assert activations(wrapped, "cpu", 64) == ours < activations(layouts.llama, "cpu", 64)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.inner = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x):
        return x + self.inner(self.norm(x))


class SequenceSplit(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 64), nn.Linear(64, 2)
        self.blocks = nn.Sequential(*(Mlp() for _ in range(6)))

    def forward(self, input_ids, labels):
        loss = self.head(self.blocks(self.embedding(input_ids))).sum()
        return layouts.transformers.modeling_outputs.CausalLMOutput(loss=loss)


def sequence_plan():
    gather = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    return {
        "embedding": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": styles.SequenceParallel(),
        "blocks.*.inner": styles.PrepareModuleInput(**gather),
        "blocks.*.inner.0": styles.ColwiseParallel(),
        "blocks.*.inner.2": styles.RowwiseParallel(output_layouts=Shard(1)),
        "head": styles.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


def peak_with_sequence_parallelism(batch):
    model = paraminit.prepare(lazily(SequenceSplit), degrees(tp=2), tp_plan=sequence_plan())
    trainer = measure.TorchTrainer(model, None)
    trainer.step(batch := {key: tokens.cuda() for key, tokens in batch.items()})
    trainer.optimizer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    trainer.step(batch)
    return torch.cuda.max_memory_allocated()


def test_a_plan_of_torchs_styles_with_sequence_parallelism_matches_its_allocations():
    batch = dict.fromkeys(BATCH, torch.zeros(8, 128, dtype=torch.long))
    measured = on_gpus.run_on_gpus(2, peak_with_sequence_parallelism, batch, backend="nccl")
    options = {"example_inputs": batch, "device": "cuda", "tp_plan": sequence_plan()}
    planned = plan(SequenceSplit, degrees(tp=2), world_size=2, **options)
    assert planned.per_rank_bytes["peak"] == pytest.approx(max(measured), rel=0.1)


class SplitHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Mlp(), Mlp()), nn.Linear(64, 4096)

    def forward(self, x, labels):
        loss = nn.functional.cross_entropy(self.head(self.blocks(x)), labels)
        return layouts.transformers.modeling_outputs.CausalLMOutput(loss=loss)


SPLIT_HEAD = {"head": styles.ColwiseParallel(use_local_output=False)}
ROWS = {"x": torch.zeros(2048, 64), "labels": torch.zeros(2048, dtype=torch.long)}


def peak_with_a_split_loss():
    model = paraminit.prepare(lazily(SplitHead), degrees(tp=2), tp_plan=SPLIT_HEAD)
    with styles.loss_parallel():
        measure.TorchTrainer(model, None).step({key: rows.cuda() for key, rows in ROWS.items()})
    return torch.cuda.max_memory_allocated()


def test_a_loss_on_split_logits_is_planned_as_loss_parallel_computes_it():
    measured = on_gpus.run_on_gpus(2, peak_with_a_split_loss, backend="nccl")
    options = {"example_inputs": ROWS, "device": "cuda", "tp_plan": SPLIT_HEAD}
    planned = plan(SplitHead, degrees(tp=2), world_size=2, **options)
    assert planned.per_rank_bytes["peak"] == pytest.approx(max(measured), rel=0.05)


def test_a_budget_counts_the_activations_of_one_rank():
    def checkpointed(config):
        config = paraminit.Config.load(config | {"checkpointing": {"budget": budget}})
        settled = checks.check(lazily(on_gpus.llama), config, example_inputs=BATCH, world_size=2)
        return settled.checkpointing.target != "none"

    split = plan(on_gpus.llama, degrees(tp=2), world_size=2, example_inputs=BATCH, device="cpu")
    budget = split.per_rank_bytes["activations"]
    assert checkpointed({}) and not checkpointed(degrees(tp=2))


def wide():
    """Its rows are long enough for a rank to skip the other ranks' columns."""
    sizes = {"hidden_size": 64, "intermediate_size": 2**14, "num_hidden_layers": 1}
    return layouts.causal("mixtral", **sizes, num_local_experts=2, vocab_size=2**13)


def bytes_read_and_held(folder, configs):
    def read_so_far():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    found = []
    for config in (configs[0], *configs):  # the first also imports modules
        model = lazily(lambda: layouts.transformers.AutoModelForCausalLM.from_pretrained(folder))
        before = read_so_far()
        paraminit.prepare(model, config)
        found.append((read_so_far() - before, measure.bytes_of(model.parameters())))
        dist.barrier()
    return found[1:]


@pytest.mark.parametrize(("build", "split"), [(on_gpus.llama, "tp"), (wide, "ep")])
def test_start_up_reads_and_holds_what_was_planned(build, split, tmp_path):
    build().save_pretrained(tmp_path)
    configs = [{}, degrees(**{split: 2})]
    ranks = run_ranks(2, bytes_read_and_held, tmp_path, configs)
    for config, *figures in zip(configs, *ranks, strict=True):
        startup = plan(build, config, world_size=2, device="cpu").startup
        read, held = zip(*figures, strict=True)
        assert startup["rank_read_bytes"] == pytest.approx(max(read), rel=0.05)
        assert startup["node_host_bytes"] == pytest.approx(sum(held), rel=0.01)


def test_a_node_of_gpus_holds_pinned_buffers_and_what_is_offloaded():
    def host(**offload):
        config = {"sharding": {"deepspeed": zero_config(3, **offload)}}
        model = nn.Linear(2**16, 2**16, bias=False, device="meta")
        return plan(model, config, world_size=16, device="cuda").startup["node_host_bytes"] / 2**30

    assert host() == host(offload_param={"device": "nvme", "nvme_path": "/nvme"}) == 1
    assert host(offload_param={"device": "cpu"}) == 1 + 8


def test_the_stages_of_a_pipeline_share_out_the_blocks_and_the_first_has_most_in_flight():
    def stack():
        return nn.Sequential(*(Mlp() for _ in range(7)))

    options = {"example_inputs": torch.zeros(512, 64), "device": "cpu"}
    whole = plan(stack, world_size=2, **options).per_rank_bytes
    staged = plan(stack, world_size=6, pipeline_parallel=3, **options)
    assert staged.per_rank_bytes["parameters"] == whole["parameters"] * 3 / 7
    assert staged.per_rank_bytes["activations"] == pytest.approx(whole["activations"] * 9 / 7)
    assert "stage 1 of 3, the fullest, with 3 of 6 microbatches" in str(staged)
    assert json.loads(json.dumps(staged.to_dict()))["layout"]["pipeline_parallel"] == 3


def test_both_ends_of_a_pipeline_hold_a_tied_weight_and_its_gradient():
    model = lazily(on_gpus.tied_llama)
    blocks = sum(p.nbytes for p in model.model.layers.parameters())
    ends = model.lm_head.weight.nbytes + model.model.norm.weight.nbytes
    sizes = plan(model, world_size=2, pipeline_parallel=2, example_inputs=BATCH).per_rank_bytes
    assert sizes["gradients"] == sizes["parameters"] == pytest.approx(blocks / 2 + ends, abs=512)


def test_a_split_is_suggested_when_checkpointing_is_not_enough_and_more_ranks_keep_it_whole():
    def peak(config, ranks=4):
        return plan(wide, config, world_size=ranks).per_rank_bytes["peak"]

    suggestion = plan(wide, world_size=4, memory=peak({}) - 1).suggestion
    assert (suggestion.changes, suggestion.world_size) == (
        ("use expert parallelism of degree 2",),
        4,
    )
    more = plan(wide, degrees(tp=2, ep=2), world_size=4, memory=peak(degrees(2, 2), 16)).suggestion
    assert more.world_size % 2 == 0 and more.peak == peak(more.config, more.world_size)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"pipeline_parallel": 3}, r"3 pipeline stages .* would work: 1, 2\.$"),
        ({}, {"pipeline_parallel": 4}, "one of the 2 blocks"),
        ({}, {"pipeline_parallel": 0}, "pipeline_parallel=0"),
        ({"sharding": {"engine": "ddp"}}, {"pipeline_parallel": 2}, "fsdp2 only"),
        (degrees(ep=4), {"pipeline_parallel": 2, "ep_plan": layouts.ep_plan()}, r"the 2 rank"),
        (degrees(ep=2), {"ep_plan": layouts.ep_plan()}, "OneExpertEach.* is not known"),
    ],
)
def test_a_layout_that_cannot_be_planned_is_refused(config, options, message):
    with pytest.raises(ValueError, match=message):
        plan(layouts.Own, config, world_size=4, **options)
