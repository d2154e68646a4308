"""DeepSpeed's CUDA path."""

import pytest
import torch
import torch.distributed as dist

import paraminit
from paraminit import InitContext, fingerprint, materialize
from tests.gpu import SIMULATED, own_gpu
from tests.gpu.common import (
    batches,
    checkpoint_of,
    devices_of,
    launched,
    lazy,
    llama,
    losses,
    rank,
    world_size,
)
from tests.zero import start_engine, zero_config

deepspeed = pytest.importorskip("deepspeed")


def assert_trains(model, config, plain):
    assert deepspeed.get_accelerator().device_name() == "cuda" and dist.get_backend() == "nccl"
    assert devices_of([*model.parameters(), *model.buffers()]) == {own_gpu()}
    assert fingerprint(model) == fingerprint(plain)
    engine, found = start_engine(model, config, lr=0.5), []
    for tokens in batches():
        tokens = tokens.chunk(world_size())[rank()].to(own_gpu())
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        found.append(loss.item())
    tolerance = 1e-5 if SIMULATED else 1e-3
    torch.testing.assert_close(torch.tensor(found), losses(plain.cpu()), rtol=tolerance, atol=0)


@launched
@pytest.mark.parametrize("given_to", ["context", "materialize", "prepare"])
def test_stage_2_puts_each_rank_on_its_gpu(given_to):
    config = zero_config(2)
    if given_to == "context":
        model = InitContext("cuda", deepspeed=config)(llama)()
    elif given_to == "materialize":
        materialize(model := lazy(), device="cuda", deepspeed=config)
    else:
        model = paraminit.prepare(lazy(), {"version": 1, "sharding": {"deepspeed": config}})
    assert_trains(model, config, llama())


@launched
@pytest.mark.parametrize("source", ["host", "gpu", "file"])
def test_stage_3_holds_only_its_partitions_of_values_from(source, tmp_path):
    def build():
        with torch.device("cuda" if source == "gpu" else "cpu"):
            return llama(num_hidden_layers=4)

    config, plain = zero_config(3), llama(1, num_hidden_layers=4)
    weights = checkpoint_of(plain, tmp_path) if source == "file" else None
    model = lazy(build, "cuda")
    materialize(model, deepspeed=config, weights=weights)
    size = 4 * plain.num_parameters()
    assert torch.cuda.max_memory_allocated() < (1 / world_size() + 0.2) * size
    assert_trains(model, config, plain if weights else build())


@launched
def test_offloaded_partitions_are_pinned():
    config = zero_config(3, offload_param={"device": "cpu", "pin_memory": True})
    materialize(model := lazy(), deepspeed=config)
    assert all(parameter.ds_tensor.is_pinned() for parameter in model.parameters())
    assert fingerprint(model) == fingerprint(llama())


@launched
def test_stage_3_trains_with_offloaded_activations():
    config, model = zero_config(3), lazy()
    paraminit.apply_block_checkpointing(model, {"offload": [0], "full": [1]})
    materialize(model, deepspeed=config)
    assert_trains(model, config, llama())
