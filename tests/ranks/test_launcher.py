import pytest
import torch

from paraminit.ranks.launcher import resolve_device


@pytest.fixture
def chosen(monkeypatch):
    """A node with four accelerators; the list ends with the current one."""
    indices = [0]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", indices.append)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: indices[-1])
    return indices


def test_auto_selects_the_device_of_the_local_rank(chosen, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert resolve_device("auto") == resolve_device("cuda") == torch.device("cuda", 2)
    assert chosen == [0, 2]


def test_more_ranks_than_devices_is_an_error(chosen, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(ValueError, match="at most 4 ranks"):
        resolve_device("auto")


def test_auto_is_the_cpu_without_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert resolve_device("auto") == torch.device("cpu")
