"""The simulator refuses what a GPU refuses, and the runner reports it."""

import ctypes
import io
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu import needs_simulator, own_gpu, run_on_gpus

pytestmark = needs_simulator


def _refusals():
    x = torch.ones(4, device="cuda")
    assert torch.accelerator.current_accelerator().type == "cuda" and x.device == own_gpu()
    assert (x * torch.tensor(2.0))[torch.tensor([0])].item() == 2  # as CUDA allows
    assert torch.empty(1, device="cuda").isnan().item()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="same device"):
        nn.functional.embedding(torch.tensor([0]), x.view(2, 2))
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="for generator"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(x[::2])
    with pytest.raises(OSError, match="Bad address"), io.FileIO(__file__) as file:
        file.readinto((ctypes.c_ubyte * 4).from_address(x.data_ptr()))
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.empty(0, device="cuda").device))
    thread.start()
    thread.join()
    assert seen == [torch.device("cuda", 0)]
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.empty(0, device="cuda:0"))


def test_it_refuses_what_a_gpu_refuses():
    run_on_gpus(2, _refusals, backend="nccl")


def _what_only_cuda_takes():
    own = torch.full((2, 3), dist.get_rank(), dtype=torch.bfloat16, device="cuda")
    for shape in ((2, 2, 3), (12,), (3, 4)):
        dist.all_gather_into_tensor(gathered := own.new_empty(shape), own)
        assert gathered.flatten().tolist() == [0] * 6 + [1] * 6
    row = torch.tensor([[256, 1]], dtype=torch.bfloat16, device="cuda")
    assert torch.mm(row, row.T, out_dtype=torch.float32).item() == 256**2 + 1


def test_it_takes_what_a_gpu_takes():
    run_on_gpus(2, _what_only_cuda_takes, backend="nccl")


def _copies():
    x, host = torch.ones(4, device=own_gpu()), torch.zeros(4, pin_memory=True)
    host.copy_(x, non_blocking=True)
    assert host.isnan().all()
    back = host.to(own_gpu(), non_blocking=True)
    torch.accelerator.synchronize()
    assert host.tolist() == back.tolist() == [1] * 4
    x.copy_(host, non_blocking=True)
    host.zero_()


def test_a_pinned_buffer_must_not_change_while_it_is_copied():
    with pytest.raises(AssertionError, match="before its non-blocking copy had finished"):
        run_on_gpus(1, _copies)


def _allocate_on_the_current_gpu():
    return torch.ones(4, device="cuda").device.index


def test_a_rank_must_keep_to_its_own_gpu():
    assert run_on_gpus(2, _allocate_on_the_current_gpu, backend="nccl") == [0, 1]
    with pytest.raises(AssertionError, match="16 bytes were allocated on cuda:0"):
        run_on_gpus(2, _allocate_on_the_current_gpu)


def do_what_cuda_allows():
    state = torch.cuda.get_rng_state()
    torch.empty(0, device="cuda").normal_()
    assert torch.equal(torch.cuda.get_rng_state(), state)
    half = torch.ones(2, 2, dtype=torch.bfloat16, device="cuda")
    assert torch.mm(half, half, out_dtype=torch.float32).dtype == torch.float32
    for part, whole in (((2, 3), (12,)), ((6,), (2, 3, 2)), ((2, 3), (2, 2, 3)), ((), (2,))):
        own = torch.full(part, dist.get_rank(), device="cuda")
        dist.all_gather_into_tensor(gathered := own.new_empty(whole), own)
        assert gathered.flatten().tolist() == [0] * own.numel() + [1] * own.numel()


def test_it_allows_empty_draws_wider_products_and_gathers_into_any_shape():
    run_on_gpus(2, do_what_cuda_allows, backend="nccl")
