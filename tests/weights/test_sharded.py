"""Checkpoints that several ranks wrote, against DeepSpeed's and torch's own readers."""

import argparse
import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from paraminit import WeightsError, materialize, shard
from paraminit.weights import open_weights
from tests.loading.common import Net, state_of, trained
from tests.oracle import assert_same as assert_same_model
from tests.oracle import lazily
from tests.ranks import run_ranks
from tests.weights.common import assert_same, contents, read
from tests.zero import quick_deepspeed, zero_config

pytest.importorskip("deepspeed")
SAVES = {
    "1": zero_config(1),
    "2": zero_config(2, "bf16", round_robin_gradients=True),
    "3": zero_config(3, "bf16", sub_group_size=20),
}


class Trainable(Net):
    def forward(self, tokens):
        hidden = self.embed(tokens)
        for linear, _ in self.blocks:
            hidden = linear(hidden) * 0.1
        return self.head(hidden).sum() + self.decoder(hidden).square().mean()


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_all(folder):
    deepspeed = quick_deepspeed()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as join

    for name, config in SAVES.items():
        model = trained(Trainable)
        model.blocks[1][0].weight.requires_grad_(False)
        learnt = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in learnt if p.dim() == dims]} for dims in (1, 2)]
        optimizer = torch.optim.AdamW(groups)
        engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=optimizer)
        engine.backward(engine(torch.arange(4) + dist.get_rank()))
        engine.step()
        engine.save_checkpoint(folder / name, client_state={"options": argparse.Namespace(a=1)})
        if dist.get_rank() == 0:
            torch.save(join(folder / name), folder / f"{name}.pt")
    engine.save_checkpoint(folder / "trap", client_state={"trap": Trap(folder / "sprung")})

    state = shard(trained()).state_dict()
    columns = torch.arange(40.0).view(5, 8)
    state["columns"] = distribute_tensor(columns, init_device_mesh("cpu", (3,)), [Shard(1)])
    files = {key: 1 + number % 2 for number, key in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter(str(folder / "pieces"), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    run_ranks(3, save_all, folder := tmp_path_factory.mktemp("saves"))
    return folder


@pytest.mark.parametrize("stage", SAVES)
def test_a_zero_checkpoint_has_the_values_of_zero_to_fp32_in_every_region(stage, saves):
    # At stage 1, zero_to_fp32.py loses the frozen weight.
    expected = state_of(trained()) | torch.load(saves / f"{stage}.pt")
    for weights in (saves / stage, saves / stage / "global_step1"):
        found = contents(weights)
        assert_same({key: found[key].to(expected[key].dtype) for key in found}, expected)
    assert found["head.weight"].dtype == torch.float32
    source = open_weights(weights)[0].tensors["embed.weight"]
    for start in range(11):
        region = (slice(start, min(start + 4, 11)), slice(start % 6, 6))
        assert torch.equal(read(source, region), expected["embed.weight"][region])
    materialize(model := lazily(Net), weights=saves / stage, strict=True)
    (plain := Net()).load_state_dict(expected)
    assert_same_model(model, plain)


def test_no_pickled_code_runs(saves):
    assert contents(saves / "trap").keys() == Net().state_dict().keys()
    assert not (saves / "sprung").exists()


def test_stage_2_without_its_optimizer_files_gives_the_models_own_weights(saves, tmp_path):
    shutil.copy(saves / "2/global_step1/mp_rank_00_model_states.pt", tmp_path)
    assert "not the float32 master copy" in open_weights(tmp_path)[0].notes[0]
    master = torch.load(saves / "2.pt")["head.weight"]
    assert torch.equal(contents(tmp_path)["head.weight"], master.bfloat16())


def remove(pattern):
    return lambda folder: [path.unlink() for path in list(folder.rglob(pattern))]


def copy(pattern, name):
    return lambda folder: [shutil.copy(p, p.with_name(name)) for p in list(folder.rglob(pattern))]


def truncate(pattern):
    return lambda folder: [os.truncate(path, 900) for path in folder.rglob(pattern)]


@pytest.mark.parametrize(
    ("save", "damage", "words"),
    [
        ("3", remove("*rank_2*optim_states.pt"), "rank 2's file .* is missing"),
        ("3", remove("*optim_states.pt"), "rank 0's file .* is missing"),
        ("3", remove("*rank_1*model_states.pt"), "rank 1's file .* is missing"),
        ("3", truncate("*rank_1*optim_states.pt"), "rank_1.*truncated"),
        ("1", copy("*rank_2*", "zero_pp_rank_3_mp_rank_00_optim_states.pt"), "older save"),
        ("1", copy("mp_rank_00*", "mp_rank_01_model_states.pt"), "wrote mp_rank_01_model"),
        ("1", lambda folder: (folder / "latest").write_text("step9\r\n"), "'step9', which is miss"),
        ("pieces", remove("shard-00002-*"), "do not add up"),
        ("pieces", remove("*-00002-of-*"), "model-00002-of-. are missing"),
    ],
)
def test_an_incomplete_or_mixed_save_is_refused(save, damage, words, saves, tmp_path):
    damage(shutil.copytree(saves / save, tmp_path / save))
    with pytest.raises(WeightsError, match=words):
        contents(tmp_path / save)


def test_the_pieces_of_the_hugging_face_writer_are_joined(saves):
    expected = state_of(trained()) | {"columns": torch.arange(40.0).view(5, 8)}
    assert_same(contents(saves / "pieces"), expected)
    with pytest.raises(WeightsError, match="Name its folder"):
        open_weights(next((saves / "pieces").glob("shard-*")))
