"""Tensors that a constructor makes on a GPU: lazy, with the values of a plain build there."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import paraminit
from paraminit import InitContext, fingerprint, is_lazy, materialize, shard
from tests.gpu import own_gpu
from tests.gpu.common import (
    CPU,
    assert_holds,
    devices_of,
    joined,
    lazy,
    llama,
    rank,
    world_size,
)
from tests.oracle import lazily, plainly, tensors_of


def named_device():
    return nn.Sequential(nn.Linear(8, 6, device="cuda"), nn.Embedding(9, 4, 0, device="cuda"))


def moved():
    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)).cuda()


def moved_and_drawn_again():
    model = moved()
    nn.init.normal_(model[0].weight)
    return model


def inner_default_device():
    with torch.device("cuda"):
        return llama(pad_token_id=3, tie_word_embeddings=True)


def initialisers():
    model = nn.Sequential(*(nn.Linear(24, 20, device="cuda") for _ in range(5)))
    nn.init.trunc_normal_(model[0].weight, a=-1.5, b=1.5)
    nn.init.orthogonal_(model[1].weight)
    nn.init.eye_(model[2].weight)
    nn.init.normal_(model[3].weight[:, 3:7], generator=torch.Generator("cuda").manual_seed(3))
    with torch.no_grad():
        model[4].weight[[0, 2]] *= 3
        model[4].bias.copy_(torch.randperm(20, device="cuda").float().sqrt())
        model[4].bias.mul_(torch.rand(())).add_(torch.randint(5, (20,), device="cuda"))
    return model


def both_devices():
    model = nn.Sequential(nn.Linear(8, 6, device="cuda"), nn.Linear(8, 6), nn.Linear(8, 6))
    model[1].weight.data += model[0].weight.data.cpu() * 2
    model[2].bias = nn.Parameter(torch.randn_like(model[1].bias, device="cuda"))
    model.register_buffer(
        "table", torch.tensor([1.0, 2.0], device="cuda").exp() * model[0].bias[:2].data
    )
    return model


def cast_and_copied():
    return copy.deepcopy(named_device().bfloat16())


ON_THE_GPU = [named_device, moved, moved_and_drawn_again, inner_default_device, initialisers]


def generator_states():
    return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()


@pytest.mark.cuda(backend="nccl")
@pytest.mark.parametrize("build", [*ON_THE_GPU, both_devices, cast_and_copied])
def test_values_devices_and_generators_are_those_of_a_plain_build(build):
    expected, states = tensors_of(plainly(build)), generator_states()
    model = lazily(build)
    assert all(map(is_lazy, model.parameters())) and generator_states() == states
    materialize(model)
    assert generator_states() == states
    for built in (model, plainly(InitContext()(build))):
        torch.testing.assert_close(tensors_of(built), expected, rtol=0, atol=0)
    assert paraminit.verify(build)


@joined
@pytest.mark.parametrize("engine", ["fsdp2", "offload", "fsdp1"])
def test_shards_have_the_gpus_values(engine):
    for build in ON_THE_GPU:
        if engine == "fsdp1":
            model = paraminit.shard_fsdp1(lazily(build))
        else:
            offload = {"offload_policy": CPUOffloadPolicy()} if engine == "offload" else {}
            materialize(model := shard(lazily(build), **offload))
        assert_holds(model, plainly(build), CPU if engine == "offload" else None)


@joined
def test_the_peak_is_the_shard_and_one_tensor_and_the_report_says_so():
    def build():
        return nn.Sequential(*(nn.Linear(512, 512, bias=False, device="cuda") for _ in range(12)))

    size = 512 * 512 * 4
    model = shard(lazily(build))
    assert torch.cuda.memory_allocated() == 0
    report = materialize(model, threads=2)
    assert torch.cuda.max_memory_allocated() <= (12 / world_size() + 1.01) * size
    assert all("one whole tensor at a time" in entry.slow_path for entry in report.tensors)
    assert_holds(model, plainly(build))


@joined
def test_ranks_with_different_seeds_draw_what_the_first_ranks_gpu_would():
    torch.manual_seed(rank())
    model = lazy(named_device)
    states = generator_states()
    materialize(model, group=dist.group.WORLD)
    assert generator_states() == states
    torch.manual_seed(0)
    assert_holds(model, named_device())


@pytest.mark.cuda
def test_the_contexts_device_and_dtype_come_after_the_gpus_draws():
    materialize(model := lazily(named_device, device="cpu", dtype=torch.bfloat16))
    assert devices_of(model.parameters()) == {CPU}
    assert fingerprint(model) == fingerprint(plainly(named_device).bfloat16())


@pytest.mark.cuda
def test_a_draw_after_an_explicit_move_outside_the_block_is_the_gpus():
    def redrawn(model):
        nn.init.normal_(model.cuda()[0].weight)
        return model

    def build():
        return nn.Sequential(nn.Linear(8, 6))

    model = redrawn(lazily(build))
    assert all(map(is_lazy, model.parameters()))
    materialize(model)
    assert_holds(model, redrawn(plainly(build)))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("torch.ones(3, device='cuda') + torch.ones(3)", "same device"),
        ("torch.ones(3, device='cuda').mul_(torch.ones(3))", "same device"),
        ("torch.randn(3, device='cuda', generator=torch.Generator())", "for generator"),
        ("torch.randn(3, generator=torch.Generator('cuda'))", "Expected a"),
        ("torch.ones(3, device='cuda:15')", "invalid device"),
    ],
)
def test_what_a_gpu_refuses_is_refused_in_the_block(mistake, words):
    with InitContext(lazy=True), pytest.raises(RuntimeError, match=words):
        eval(mistake)


@pytest.mark.cuda
def test_verify_sees_another_device():
    def build():
        return nn.Linear(2, 2).to("cpu" if is_lazy(torch.ones(1)) else own_gpu())

    assert "weight has device cpu, not cuda:0" in str(paraminit.verify(build))
