"""Placeholders that report a device which this machine need not have."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from paraminit import is_lazy, materialize, shard, tape
from tests.oracle import lazily, llama, plainly
from tests.ranks import run_ranks

ELSEWHERE = torch.device("xla:0")  # torch moves tensors there without loading a backend


def on_host(tensor):
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    tape.source_of(tensor).read((), out)
    return out


def test_moving_is_recorded_and_allocates_nothing():
    huge = lazily(lambda: nn.Linear(1_000_000, 1_000_000)).to(ELSEWHERE, torch.bfloat16)
    assert huge.weight.device == ELSEWHERE and is_lazy(huge.weight)
    model = lazily(llama).to(ELSEWHERE)
    for tensor, expected in zip(model.buffers(), plainly(llama).buffers(), strict=True):
        assert tensor.device == ELSEWHERE and torch.equal(on_host(tensor), expected)


def test_surgery_on_a_model_destined_for_a_device_gives_the_cpu_values():
    weight = tape.bound_copy(lazily(lambda: nn.Linear(20, 9)).weight, ELSEWHERE)
    weight.normal_().mul_(2)
    assert weight.device == ELSEWHERE
    plainly(lambda: nn.Linear(20, 9))
    assert torch.equal(on_host(weight), torch.randn(9, 20) * 2)


def test_a_draw_after_an_explicit_move_is_left_to_that_device():
    weight = lazily(lambda: nn.Linear(20, 9)).weight.data.to(ELSEWHERE)
    with pytest.raises((NotImplementedError, ImportError, RuntimeError), match=r"(?i)xla"):
        weight.normal_()


def shard_on_an_empty_backend():
    """The device can only make empty tensors, so anything but recording would raise."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("npu")

    @torch.library.impl("aten::empty.memory_format", "PrivateUse1")
    def empty(size, **options):
        assert size == [0]
        return torch._C._acc.create_empty_tensor(size, torch.float32)

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    mesh = init_device_mesh("npu", (2,))
    expected = plainly(llama).lm_head.weight[51:]

    model = shard(lazily(llama), mesh=mesh)
    part = model.lm_head.weight.to_local()
    assert part.device.type == model.model.rotary_emb.inv_freq.device.type == "npu"
    assert torch.equal(on_host(part), expected)

    model = shard(lazily(llama), mesh=mesh, offload_policy=CPUOffloadPolicy())
    assert model.lm_head.weight.to_local().is_pinned() and is_lazy(model.lm_head)

    model = shard(lazily(llama), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    materialize(model.lm_head)
    assert torch.equal(model.lm_head.weight._local_tensor, expected)


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a build may have one accelerator only")
def test_stock_fsdp2_moves_pins_and_offloads_placeholders():
    run_ranks(1, shard_on_an_empty_backend, backend=None)
