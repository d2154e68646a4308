"""A folder with one file for each rank gives the whole model, or an error."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from paraminit import WeightsError, load
from tests.converting.common import assert_holds, convert, refused
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks

UNPROVED = "nothing shows whether the last rank's file is missing"
# What only rank 3 has changed, far from the values that are sampled.
DRIFTS = {"replica": [Replicate(), Shard(0)], "everywhere": [Replicate(), Replicate()]}
PLAIN = {
    "scale": torch.tensor(1.0),
    "gain": torch.ones(1),
    "expert_ids": torch.ones(4, dtype=torch.int64),
}


def untied():
    return llama(tie_word_embeddings=False, num_hidden_layers=1)


def whole():
    return plainly(untied).state_dict()


def stage(number):
    """The last stage has only the head, which a checkpoint may otherwise lack."""
    return {key: each for key, each in whole().items() if key.startswith("lm_head") == number}


def placed(tensor, mesh, placements):
    replicated = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicated.redistribute(mesh, placements)


def save_all(root):
    rank = dist.get_rank()

    def save(folder, state, mesh, placements, plain=None, name="rank"):
        (root / folder).mkdir(exist_ok=True)
        state = {key: placed(each, mesh, placements) for key, each in state.items()}
        torch.save(state | (plain or {}), root / folder / f"model_{name}{rank}.pt")

    line = dist.init_device_mesh("cpu", (4,))
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    hybrid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    own = DeviceMesh.from_group(groups[rank // 2], "cpu")
    save("sliced", stage(rank // 2), grid["dp"], [Shard(0)])
    save("numbered", stage(rank // 2), grid["dp"], [Shard(0)], name="")
    save("own meshes", stage(rank // 2), own, [Shard(0)])
    save("hybrid", whole(), hybrid, [Replicate(), Shard(0)])
    save("experts", stage(0), line, [Replicate()], stage(1) if rank == 3 else {})
    for folder, placements in DRIFTS.items():
        state = whole()
        state["lm_head.weight"][-20, 7] += rank == 3
        save(folder, state, hybrid, placements)
    for key, value in PLAIN.items():
        save(key, whole(), line, [Shard(0)], {key: value * rank})


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    run_ranks(4, save_all, root := tmp_path_factory.mktemp("ranks"))
    return root


def copy_of(saves, folder, ranks=4):
    os.mkdir("in")
    for path in sorted((saves / folder).iterdir())[:ranks]:
        shutil.copy(path, "in")
    untied().config.save_pretrained("config")
    return "in"


def state_the_size(size=4):
    for path in list(Path("in").iterdir()):
        path.rename(path.with_name(f"world_size_{size}_{path.name}"))


@pytest.mark.parametrize("folder", ["sliced", "numbered", "experts"])
def test_the_mesh_shows_that_all_files_are_there(folder, saves):
    convert(saves / folder, "out")
    assert_holds("out", whole())


@pytest.mark.parametrize(
    ("folder", "words"), [("sliced", "file of rank 2 is missing"), ("numbered", "4 ranks saved it")]
)
def test_the_mesh_shows_that_the_last_stage_is_missing(folder, words, saves):
    assert words in refused(copy_of(saves, folder, 2), "out")
    with pytest.raises(WeightsError, match=words):
        load(untied(), "in", strict=False)


@pytest.mark.parametrize("folder", ["own meshes", "hybrid"])
def test_a_mesh_that_may_be_a_part_of_the_job_needs_a_model_or_the_size(folder, saves):
    said = refused(copy_of(saves, folder), "out")
    assert UNPROVED in said and "--model" in said and "world_size" in said
    convert("in", "by model", "--model", "config")
    state_the_size()
    convert("in", "by size")
    for out in ("by model", "by size"):
        assert_holds(out, whole())


@pytest.mark.parametrize("folder", ["own meshes", "experts"])
def test_a_head_in_a_missing_file_is_not_taken_for_new(folder, saves):
    assert UNPROVED in refused(copy_of(saves, folder, 2), "out")
    with pytest.raises(WeightsError, match=f"no lm_head.weight, and {UNPROVED}"):
        load(untied(), "in")
    shutil.copy("config/config.json", "in")
    assert "1 missing: lm_head.weight" in refused("in", "out")


def test_one_replica_is_enough_for_a_model(saves):
    assert UNPROVED in refused(copy_of(saves, "hybrid", 2), "out")
    load(model := untied(), "in")
    assert_same(model, plainly(untied))


def rename_all(pattern):
    for rank, path in enumerate(sorted(Path("in").iterdir())):
        path.rename(path.with_name(pattern.format(*divmod(rank, 2), rank=rank, nth=rank + 1)))


@pytest.mark.parametrize("dropped", ["[23]", "[01]"])
def test_the_advice_for_replicas_that_differ_leads_to_a_converted_folder(dropped, saves):
    copy_of(saves, "replica")
    state_the_size()
    assert "Keep the files of one replica" in refused("in", "out")
    for path in Path("in").glob(f"*rank{dropped}.pt"):
        path.unlink()
    expected = whole()
    expected["lm_head.weight"][-20, 7] += dropped == "[01]"
    load(model := untied(), "in")
    assert torch.equal(model.lm_head.weight, expected["lm_head.weight"])
    assert "put their number in each name" in refused("in", "out")
    for path in list(Path("in").iterdir()):
        path.rename(path.with_name(path.name.replace("size_4", "size_2")))
    convert("in", "out")
    assert_holds("out", expected)


def test_a_stated_size_does_not_hide_a_stage_that_the_mesh_shows(saves):
    copy_of(saves, "sliced", 2)
    state_the_size(2)
    assert "file of rank 2 is missing" in refused("in", "out")


@pytest.mark.parametrize(
    ("folder", "pattern"),
    [
        ("sliced", "model_pp{}_rank{}.pt"),
        ("sliced", "pp_rank_0{}_dp_rank_0{}.pt"),
        ("sliced", "model_pp{0}_rank{rank}.pt"),
        ("sliced", "from_one_rank{nth}.pt"),
        ("sliced", "model_dp2_{rank}.pt"),
        ("hybrid", "model_dp{}_tp{}.pt"),
    ],
)
def test_names_may_number_the_ranks_in_other_ways(folder, pattern, saves):
    copy_of(saves, folder)
    rename_all(pattern)
    load(model := untied(), "in")
    assert_same(model, plainly(untied))
    for path in sorted(Path("in").iterdir())[2:]:
        path.unlink()
    assert re.search(f"4 ranks saved it|file of rank|{UNPROVED}", refused("in", "out"))


def test_names_that_may_number_saves_get_advice_that_works(saves):
    copy_of(saves, "sliced")
    rename_all("model_stage{}_rank{}.pt")
    with pytest.raises(WeightsError, match="differ only in the global rank"):
        load(model := untied(), "in")
    rename_all("model_rank{rank}.pt")
    load(model, "in")
    assert_same(model, plainly(untied))


@pytest.mark.parametrize("folder", DRIFTS)
def test_replicas_that_differ_are_refused(folder, saves):
    words = "different values for the same part of lm_head.weight"
    assert words in refused(copy_of(saves, folder), "out", "--model", "config")
    with pytest.raises(WeightsError, match=words):
        load(model := plainly(untied), "in")
    assert_same(model, plainly(untied))


@pytest.mark.parametrize("key", PLAIN)
def test_small_plain_tensors_that_differ_are_refused(key, saves):
    assert f"different values for {key}" in refused(saves / key, "out")
    convert(saves / key, "out", "--rename", f"{key}=None")
    assert_holds("out", whole())


@pytest.mark.parametrize(
    "names", [["rank0.pt"], ["rank_0.safetensors"], ["part0.safetensors", "part1.safetensors"]]
)
def test_numbered_files_of_plain_tensors_may_lack_the_last_one(names):
    os.mkdir("in")
    for number, name in enumerate(names):
        save = torch.save if name.endswith(".pt") else save_file
        save(dict(list(stage(0).items())[number :: len(names)]), f"in/{name}")
    assert UNPROVED in refused("in", "out")
    with pytest.raises(WeightsError, match=UNPROVED):
        load(untied(), "in")
    state_the_size()
    assert re.search("file of rank 1 is missing|4 ranks saved it", refused("in", "out"))


def test_a_file_of_plain_tensors_that_is_named_is_taken_as_whole():
    torch.save(whole(), "rank0.pt")
    convert("rank0.pt", "out")
    assert_holds("out", whole())
