"""Where each read is a round trip, a load makes few of them, and many at once."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from paraminit import WeightsError, is_lazy, load, materialize, shard, tape
from paraminit.tape.replay.readers import READERS
from paraminit.weights import files, open_weights
from tests.loading.common import Net, state_of, trained
from tests.loading.test_ranks import ZERO3, assert_partitions_same
from tests.oracle import assert_same, cast, lazily, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed


class Remote:
    """Stands for `os.preadv` on shared storage. `threads` has the caller of each read."""

    def __init__(self):
        self.preadv, self.threads = os.preadv, []

    def __call__(self, *args):
        self.threads.append(threading.current_thread())
        time.sleep(2 * files.REMOTE_SECONDS)
        return self.preadv(*args)


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setattr(os, "preadv", remote := Remote())
    return remote


def saved(build, folder):
    save_file(state_of(trained(build)), folder / "model.safetensors")
    return folder


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(READERS // 2)))


@pytest.mark.parametrize("make", [lazily, plainly])
def test_the_reads_in_flight_are_not_bound_by_the_threads(make, remote, tmp_path, monkeypatch):
    all_waiting = threading.Barrier(READERS, timeout=60)

    def after_the_others(method):
        return lambda *args: (all_waiting.wait(), method(*args))[1]

    for name in ("read", "sample"):
        monkeypatch.setattr(
            files.FileTensor, name, after_the_others(getattr(files.FileTensor, name))
        )
    materialize(model := make(layers), weights=saved(layers, tmp_path), threads=1)
    assert_same(model, trained(layers))
    assert not any(each.is_alive() for each in set(remote.threads) - {threading.current_thread()})


def test_a_slice_of_columns_does_not_cost_a_round_trip_a_row(remote, tmp_path):
    save_file({"matrix": (matrix := torch.randn(512, 8192))}, tmp_path / "model.safetensors")
    source = open_weights(tmp_path)[0].tensors["matrix"]
    remote.threads.clear()
    with tape.replaying(1):
        tape.read_source(source, (slice(0, 512), slice(4096, 8192)), out := torch.empty(512, 4096))
    assert torch.equal(out, matrix[:, 4096:])
    assert len(remote.threads) <= 512 / 16 and len(set(remote.threads)) > 1


def test_steps_after_the_load_see_its_values(remote, tmp_path):
    def edited(model):
        model.head.weight.data[1:].mul_(2)
        model.embed.weight.data[3] = model.head.weight.data.sum(0)
        return model

    load(model := lazily(Net), saved(Net, tmp_path))
    with torch.inference_mode():
        materialize(edited(model).to(torch.bfloat16))
    assert_same(model, edited(trained()).to(torch.bfloat16))


def test_a_read_that_fails_in_the_background_changes_nothing(remote, tmp_path, monkeypatch):
    def failing(source, *args):
        if source.shape == (3,):
            raise WeightsError("the disk is gone")
        read(source, *args)

    read, model = files.FileTensor.read, lazily(Net)
    with monkeypatch.context() as patch, pytest.raises(WeightsError, match="the disk is gone"):
        patch.setattr(files.FileTensor, "read", failing)
        materialize(model, weights=saved(Net, tmp_path))
    assert all(map(is_lazy, model.parameters()))
    materialize(model)
    assert_same(model, plainly(Net))


def under_each_engine(folder):
    quick_deepspeed()
    if dist.get_rank():
        os.preadv = Remote()
    materialize(model := shard(lazily(Net, dtype=torch.bfloat16)), weights=folder)
    assert_same(model, cast(trained(), torch.bfloat16))
    materialize(model := lazily(Net), weights=folder, deepspeed=ZERO3)
    assert_partitions_same(model, trained())


def test_ranks_agree_when_only_one_has_slow_storage(tmp_path):
    run_ranks(2, under_each_engine, saved(Net, tmp_path))
