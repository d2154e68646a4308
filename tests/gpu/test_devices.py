"""Which GPU a rank uses. The runner fails any rank that allocates on another's."""

import contextlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paraminit
from paraminit import InitContext, fingerprint, materialize, shard
from paraminit.ranks.devices import resolve_device
from tests.gpu import SIMULATED, own_gpu
from tests.gpu.common import (
    CPU,
    assert_holds,
    assert_trains,
    devices_of,
    joined,
    launched,
    lazy,
    llama,
    rank,
    stock_shard,
)

swapped = pytest.mark.cuda(ranks=2, strays=True)


def other_gpu():
    return torch.device("cuda", 1 - rank())


def assert_only_on_the_other_gpu(model):
    assert devices_of([*model.parameters(), *model.buffers()]) == {other_gpu()}
    assert fingerprint(model) == fingerprint(llama())
    assert not torch.cuda.max_memory_allocated(own_gpu())


@pytest.mark.skipif(not SIMULATED, reason="needs a torch without an accelerator")
def test_auto_is_the_cpu_without_an_accelerator():
    assert resolve_device("auto") == CPU


@launched
def test_asking_does_not_start_cuda():
    assert resolve_device("auto") == resolve_device("cuda") == own_gpu()
    assert resolve_device("cuda:0") == torch.device("cuda", 0)
    assert lazy(device="cuda").device == lazy(device="auto").device == own_gpu()
    paraminit.plan(lazy(), world_size=8)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert paraminit.verify(llama)
    assert not torch.cuda.is_initialized()
    assert torch.ones(1, device="cuda").device == own_gpu()


@pytest.mark.cuda
def test_more_ranks_than_gpus_is_an_error():
    os.environ["LOCAL_RANK"] = str(count := torch.cuda.device_count())
    if count == 1:  # as when a launcher shows each rank one GPU
        assert resolve_device("auto") == torch.device("cuda", 0)
    else:
        with pytest.raises(ValueError, match=f"at most {count} ranks"):
            resolve_device("auto")
    os.environ["LOCAL_RANK"] = "0"


@launched
@pytest.mark.parametrize("device", [None, "auto", "cuda"])
@pytest.mark.parametrize("how", [shard, stock_shard])
@pytest.mark.quick_cases("^shard-None|stock_shard-auto")
def test_a_rank_that_selects_nothing_gets_the_gpu_of_its_local_rank(device, how):
    model = lazy(device=device)
    if how is stock_shard:
        dist.init_process_group("nccl")
    materialize(how(model))
    assert torch.cuda.current_device() == rank()
    assert_trains(model, llama())


@launched
@pytest.mark.parametrize("engine", ["none", "ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("device", [None, "cuda"])
def test_prepare_puts_each_rank_on_its_gpu(engine, device):
    config = {"version": 1, "sharding": {"engine": engine}, "materialize": {"device": device}}
    assert_holds(paraminit.prepare(lazy(), config), llama())


@launched
def test_prepare_without_an_engine_keeps_the_contexts_device():
    config = {"version": 1, "sharding": {"engine": "none"}}
    assert paraminit.prepare(lazy(device="cpu"), config).device == CPU


@launched
def test_verify_first_leaves_each_rank_on_its_gpu():
    assert paraminit.verify(lambda: nn.Linear(4, 4, device="cuda"))
    materialize(model := shard(lazy()))
    assert_holds(model, llama())


@launched
@pytest.mark.parametrize("has_started", [False, True])
def test_verify_puts_the_gpus_generator_back(has_started):
    torch.cuda.set_device(own_gpu()) if has_started else None
    torch.manual_seed(5)
    paraminit.verify(lambda: nn.Linear(4, 4))
    paraminit.verify(lambda: nn.Linear(4, 4, device="cuda"))
    drawn = torch.rand(4, device="cuda")
    torch.manual_seed(5)
    assert torch.equal(drawn, torch.rand(4, device="cuda"))


@swapped
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", [shard, paraminit.shard_fsdp1])
def test_the_selected_gpu_wins_over_the_local_rank(when, how):
    torch.cuda.set_device(other_gpu()) if when == "before" else None
    model = lazy(device="cuda" if when == "before" else None)
    torch.cuda.set_device(other_gpu())
    materialize(model := how(model))
    assert torch.cuda.current_device() == other_gpu().index
    assert_only_on_the_other_gpu(model)


@swapped
@pytest.mark.parametrize("given_to", ["context", "group", "prepare", "materialize"])
def test_an_explicit_index_wins(given_to):
    if given_to == "context":
        materialize(model := shard(lazy(device=other_gpu())))
    elif given_to == "group":
        dist.init_process_group("nccl")
        dist.group.WORLD.bound_device_id = other_gpu()  # what `device_id=` does
        materialize(model := shard(lazy()))
    elif given_to == "prepare":
        torch.cuda.set_device(own_gpu())
        config = {"version": 1, "materialize": {"device": str(other_gpu())}}
        model = paraminit.prepare(lazy(), config)
    else:
        dist.init_process_group("nccl")
        materialize(model := lazy(), device=other_gpu(), group=dist.group.WORLD)
    assert_only_on_the_other_gpu(model)


@launched
@pytest.mark.parametrize("device", [None, "explicit"])
def test_ddp_needs_no_selected_gpu_even_if_seeds_differ(device):
    dist.init_process_group("nccl")
    torch.manual_seed(rank())
    model = lazy(lambda: llama(seed=None), device and own_gpu())
    materialize(model, group=dist.group.WORLD)
    assert_trains(DistributedDataParallel(model, [rank()], init_sync=False), llama())


@launched
def test_a_model_for_the_host_stays_there_under_nccl():
    dist.init_process_group("nccl")
    materialize(model := lazy(device="cpu"), group=dist.group.WORLD)
    assert model.device == CPU


@launched
@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_a_group_for_the_host_gets_a_mesh_on_the_host(backend):
    dist.init_process_group(backend)
    materialize(model := shard(lazy()))
    assert devices_of(model.parameters()) == {CPU}
    model(torch.zeros(1, 4, dtype=torch.long))


@joined
@pytest.mark.parametrize("how", ["lazy", "eager", "default_device", "materialize", "to"])
def test_every_way_to_name_the_device_gives_the_values_of_the_cpu(how):
    if how in ("eager", "default_device"):
        outer = torch.device("cuda") if how == "default_device" else contextlib.nullcontext()
        with outer, InitContext("cuda" if how == "eager" else None):
            model = llama()
    else:
        model = lazy(device="cuda" if how == "lazy" else None)
        model = model.to("cuda") if how == "to" else model
        materialize(model, device="cuda" if how == "materialize" else None)
    assert_trains(DistributedDataParallel(model), llama())
