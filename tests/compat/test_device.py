import pytest
import torch

from paraminit._compat import torch_device


@pytest.mark.cuda
def test_a_queued_call_runs_once_when_cuda_starts():
    calls = []
    torch_device.on_start("cuda", lambda: calls.append(len(torch_device.generators("cuda"))))
    assert not calls and not torch_device.has_started("cuda")
    torch.cuda.init()
    assert calls == [torch.cuda.device_count()] and torch_device.has_started("cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("starts", [False, True])
def test_a_seed_that_was_queued_before_a_fork_is_put_back(starts):
    torch.manual_seed(5)
    with torch_device.forked_generators("cuda"):
        torch.manual_seed(6)
        if starts:
            assert torch.cuda.initial_seed() == 6
    assert torch.cuda.is_initialized() == starts
    assert torch.cuda.initial_seed() == 5


@pytest.mark.cuda
def test_a_generators_state_begins_with_its_seed():
    state = torch.Generator("cuda").manual_seed(2**40 + 3).get_state()
    assert torch_device.seed_of(bytes(state.tolist())) == 2**40 + 3
