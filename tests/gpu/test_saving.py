"""Saving from GPUs."""

import pytest
import torch

import paraminit
from tests.engines import jobs
from tests.gpu import run_on_gpus
from tests.saving.common import assert_same_folder, mixtral


def stored(model):
    model.requires_grad_(False).model.norm.requires_grad_(True)
    paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
    return model


def save_under_each_engine(root):
    for engine in ("fsdp2", "fsdp1", "ddp"):
        model = paraminit.prepare(jobs.lazy(mixtral), {"sharding": {"engine": engine}})
        assert next(model.parameters()).is_cuda
        paraminit.save(model, root / engine, dtype=torch.bfloat16)
    paraminit.save(model := paraminit.shard(stored(jobs.lazy())), root / "stored-lazy")
    paraminit.materialize(model)
    paraminit.save(model, root / "stored-filled")


@pytest.mark.parametrize("ranks", [1, 2])
def test_shards_on_gpus_give_the_folder_of_one_process(ranks, tmp_path):
    run_on_gpus(ranks, save_under_each_engine, tmp_path, backend="nccl")
    jobs.plain(mixtral).bfloat16().save_pretrained(tmp_path / "plain")
    stored(jobs.plain()).save_pretrained(tmp_path / "stored")
    for name in ("fsdp2", "fsdp1", "ddp"):
        assert_same_folder(tmp_path / name, tmp_path / "plain")
    for name in ("stored-lazy", "stored-filled"):
        assert_same_folder(tmp_path / name, tmp_path / "stored")
