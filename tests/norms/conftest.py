import pytest

from paraminit.norms import blocked


@pytest.fixture(autouse=True)
def small_inputs_reach_the_kernel(monkeypatch):
    monkeypatch.setattr(blocked, "MIN_ELEMENTS", 0)
