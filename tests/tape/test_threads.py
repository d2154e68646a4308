"""Threads that the block did not start may read and write its placeholders."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paraminit import tape

ROWS = 200


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def draw(weight, row):
    weight[row].normal_(generator=torch.Generator().manual_seed(row))


def copy_real_values(weight, row):
    weight[row] = torch.arange(16.0) + row


def read_then_write(weight, row):
    weight[row] += weight[row, 0].item() + row


def one_takes_memory(weight, row):
    if row % 50 == 49:
        weight[row].numpy()[:] = row
    else:
        weight[row] += weight[row, 0].item() + row


def fill_on_a_pool(work):
    weight = torch.ones(ROWS, 16)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: work(weight, row), range(ROWS)))
    return weight


@pytest.mark.parametrize("work", [draw, copy_real_values, read_then_write, one_takes_memory])
def test_no_write_is_lost(work):
    with tape.record():
        weight = fill_on_a_pool(work)
        assert tape.is_pending(weight) == (work is not one_takes_memory)
    assert torch.equal(weight, fill_on_a_pool(work))
