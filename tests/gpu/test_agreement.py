"""Ranks that differ or fail, over a backend that carries only device tensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Partial, distribute_tensor

import paraminit
from tests.engines import jobs
from tests.engines.test_any_parameter import Odd, train
from tests.gpu import RANKS, own_gpu
from tests.gpu.common import devices_of, joined, mesh, rank, world_size

several = pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")


@joined
def test_scalars_transposes_and_few_experts_train_on_the_gpu():
    expected = train(jobs.plain(Odd))
    for model in (jobs.lazy(Odd, seed=rank()), jobs.plain(Odd)):
        paraminit.materialize(paraminit.shard(model))
        assert devices_of(model.parameters()) == {own_gpu()}
        assert paraminit.fingerprint(model) == paraminit.fingerprint(jobs.plain(Odd))
        found = train(model, rank(), world_size())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@joined
def test_a_scalar_stays_on_the_gpu_beside_offloaded_shards():
    model, plain = jobs.lazy(Odd), jobs.plain(Odd)
    paraminit.materialize(paraminit.shard(model, offload_policy=CPUOffloadPolicy()))
    inputs = torch.randn(4, 16)
    model(inputs.chunk(world_size())[rank()].to(own_gpu())).mean().backward()
    plain(inputs).mean().backward()
    ours, theirs = (each.blocks[0].gate.grad.cpu() for each in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@several
@joined
def test_own_experts_keep_their_seed_beside_shared_weights_and_a_partial_buffer():
    def build():
        model = nn.ModuleDict({"dense": nn.Linear(4, 4), "expert": nn.Linear(4, 4)})
        nn.init.orthogonal_(model.dense.weight)
        model.dense.register_buffer("counts", torch.ones(4))
        return model

    model = jobs.lazy(build, seed=rank())
    fully_shard(model.dense, mesh=mesh())
    model.dense.counts = distribute_tensor(model.dense.counts, mesh(), [Partial()])
    with pytest.warns(UserWarning, match=r"keeps its own: expert\.bias, expert\.weight"):
        paraminit.materialize(model)
    for key, seed in (("dense", 0), ("expert", rank())):
        expected = jobs.plain(build, seed)[key]
        assert paraminit.fingerprint(model[key]) == paraminit.fingerprint(expected)


@several
@joined
def test_a_device_that_one_rank_lacks_stops_all():
    with pytest.raises((RuntimeError, ValueError), match="cuda:70"):
        device = "cuda:70" if rank() else "cuda"
        paraminit.materialize(jobs.lazy(jobs.mlp), group=dist.group.WORLD, device=device)
