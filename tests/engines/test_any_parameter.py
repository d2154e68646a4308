"""`shard` takes parameters of any shape and strides, and cuts them where that wastes little."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import paraminit
from paraminit.engines.fsdp2.placement import shard_dim
from paraminit.ranks.dtensor import local
from tests.engines import jobs
from tests.engines.batched import on_ranks
from tests.ranks import run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(()))
        self.transposed = nn.Parameter(torch.randn(16, 16).t() / 4)
        self.experts = nn.Parameter(torch.randn(1, 16, 32) / 4)
        self.out = nn.Linear(32, 16)
        self.out.weight = nn.Parameter(torch.randn(32, 16).t() / 4)

    def forward(self, x):
        return x + self.gate * self.out((x @ self.transposed @ self.experts).sum(0).tanh())


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.blocks[1].gate = self.blocks[0].gate
        self.scale = nn.Parameter(torch.full((), 0.5), requires_grad=False)

    def forward(self, x):
        return self.blocks(x) * self.scale.exp()


def train(model, rank=0, ranks=1, **options):
    """With accumulation and clipping, and a parameter that is unfrozen late."""
    model.scale.requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options)
    inputs = torch.randn(2, 2, 4, 16, generator=torch.Generator().manual_seed(1))
    for step in inputs.to(model.scale.device):
        for batch in step:
            model(batch.chunk(ranks)[rank]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=options.get("foreach"))
        optimizer.step()
        optimizer.zero_grad()
    return {name: t.detach().cpu() for name, t in jobs.whole_tensors(model).items()}


@on_ranks(4)
def test_scalars_transposes_and_few_experts_train_like_one_process():
    rank, flat, hsdp = dist.get_rank(), jobs.mesh_of(dp=4), jobs.mesh_of(replicate=2, shard=2)
    for model, mesh, options in [
        (jobs.lazy(Odd, seed=rank), flat, {"foreach": True}),
        (jobs.lazy(Odd), hsdp, {"fused": True}),
        (jobs.plain(Odd), flat, {}),
    ]:
        paraminit.materialize(paraminit.shard(model, mesh=mesh))
        assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain(Odd))
        assert model.blocks[0].experts.placements[-1] == Shard(1)
        torch.testing.assert_close(train(model, rank, 4, **options), train(jobs.plain(Odd)))


@on_ranks(4)
def test_they_do_so_over_tensor_parallel_too():
    from torch.distributed.tensor import Replicate

    model, mesh = jobs.lazy(Odd), jobs.mesh_of(dp=2, tp=2)
    plan = {"blocks.*.out": ColwiseParallel(output_layouts=Replicate())}
    paraminit.materialize(
        paraminit.shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    )
    assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain(Odd))
    plain, inputs = jobs.plain(Odd), torch.randn(4, 16)
    plain(inputs).mean().backward()
    model(inputs.chunk(2)[mesh.get_local_rank("dp")]).mean().backward()
    torch.testing.assert_close(model.blocks[0].gate.grad, plain.blocks[0].gate.grad)
    ours, theirs = (each.blocks[0].out.weight.grad for each in (model, plain))
    torch.testing.assert_close(ours.full_tensor(), theirs)


def clip():
    from transformers import CLIPConfig, CLIPModel

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    tower["num_attention_heads"] = 2
    text, vision = tower | {"vocab_size": 9}, tower | {"image_size": 8, "patch_size": 4}
    return CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))


@on_ranks(4)
def test_clip_is_sharded_unmodified():
    model, plain = paraminit.shard(jobs.lazy(clip)), jobs.plain(clip)
    paraminit.materialize(model)
    jobs.assert_same_values(model, plain)
    batches = [(torch.randint(9, (3, 5)), torch.randn(3, 3, 8, 8)) for _ in range(4)]
    model(*batches[dist.get_rank()], return_loss=True).loss.backward()
    (sum(plain(*batch, return_loss=True).loss for batch in batches) / 4).backward()
    torch.testing.assert_close(model.logit_scale.grad, plain.logit_scale.grad)


@on_ranks(4)
def test_a_transposed_tie_is_refused_and_columns_of_one_buffer_are_not():
    def build(first, second):
        model, fused = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 8)
        model[0].weight, model[1].weight = nn.Parameter(first(fused)), nn.Parameter(second(fused))
        return model

    for make in (jobs.lazy, jobs.plain):
        with pytest.raises(ValueError, match=r"0\.weight is a view of the memory of 1\.weight"):
            paraminit.shard(make(lambda: build(lambda w: w[:, :4], lambda w: w[:, :4].t())))
        halves = lambda: build(lambda w: w[:, :4], lambda w: w[:, 4:])  # noqa: E731
        model = paraminit.shard(make(halves))
        paraminit.materialize(model)
        jobs.assert_same_values(model, jobs.plain(halves))


@pytest.mark.parametrize(
    ("shape", "ranks", "dim"),
    [
        ((8, 28672, 4096), 64, 1),
        ((8, 100, 4096), 64, 2),
        ((96, 1024, 1024), 64, 1),
        ((8, 28672, 4096), 8, 0),
        ((50257, 768), 64, 0),  # little padding
        ((8, 100, 100), 64, 0),  # no even dimension
        ((8,), 64, 0),
    ],
)
def test_the_first_dimension_is_left_only_where_it_wastes_much(shape, ranks, dim):
    assert shard_dim(shape, ranks) == dim


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, num_hidden_layers=2))


def one_of_64_ranks():
    dist.init_process_group("fake", rank=5, world_size=64)

    def held(**options):
        model = paraminit.shard(jobs.lazy(mixtral), **options)
        paraminit.materialize(model)
        return model, sum(local(p).untyped_storage().nbytes() for p in model.parameters())

    plain, (model, size) = jobs.plain(mixtral), held()
    assert size == sum(p.nbytes for p in plain.parameters()) / 64
    assert size == paraminit.plan(mixtral, world_size=64).per_rank_bytes["parameters"]
    ours, theirs = (each.model.layers[1].mlp.experts.down_proj for each in (model, plain))
    assert torch.equal(local(ours), theirs.chunk(64, dim=1)[5])
    assert held(shard_placement_fn=lambda parameter: None)[1] > 6 * size


def test_a_rank_of_more_than_there_are_experts_holds_its_share_as_planned():
    run_ranks(1, one_of_64_ranks, backend=None)
