import argparse
import json
import pickle
import re
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from paraminit import WeightsError
from paraminit.weights import open_weights
from tests.weights.common import read, sample, save_shards

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"


def refused(weights, *words):
    with pytest.raises(WeightsError) as caught:
        open_weights(weights)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_file_cut_anywhere_is_refused(name, tmp_path):
    path = tmp_path / name
    (torch.save if name.endswith(".pt") else save_file)(sample(), path)
    data = path.read_bytes()
    for size in [*range(1, len(data), 23), len(data) - 1]:
        path.write_bytes(data[:size])
        refused(path, name, "truncated")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
        (b"\xff" * 100, "damaged"),
    ],
)
def test_what_a_failed_download_leaves_is_named(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    refused(tmp_path, name, cause)


@pytest.mark.parametrize(
    "entry",
    [{"shape": [1 << 40]}, {"data_offsets": [0, 1 << 40]}, {"dtype": "F64"}, {"shape": [-4]}],
)
def test_a_header_that_lies_is_refused(entry, tmp_path):
    honest = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}
    header = json.dumps({"w": honest | entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    refused(path, path.name, "header")


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(index, tmp_path):
    save_shards(tmp_path, sample(), index=index)
    (tmp_path / SECOND).unlink()
    refused(tmp_path, SECOND, "missing")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        (f"../{SECOND}", "outside"),
        (f"..\\{SECOND}", "outside"),
        (f"/{SECOND}", "outside"),
        (SECOND, "no such tensor"),
        (None, "names no file"),
    ],
)
def test_an_index_that_points_astray_is_refused(place, cause, tmp_path):
    places = save_shards(tmp_path, sample()) | {"a.weight": place}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    refused(tmp_path, INDEX, cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {', "not valid JSON"),
        ("[]", "weight_map"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "two values"),
    ],
)
def test_a_damaged_index_is_refused(text, cause, tmp_path):
    (tmp_path / INDEX).write_text(text)
    refused(tmp_path, INDEX, cause)


def test_a_folder_without_one_clear_checkpoint_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    refused(tmp_path, "no weights", "config.json")
    for name in ("1.pt", "2.pt"):
        torch.save(sample(), tmp_path / name)
    refused(tmp_path, "1.pt, 2.pt")
    for name in ("1.safetensors", "2.safetensors"):
        save_file(sample(), tmp_path / name)
    refused(tmp_path, "in both 1.safetensors and 2.safetensors")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"model": argparse.Namespace(w=torch.ones(1))}, "argparse.Namespace"),
        (torch.nn.Linear(1, 1), "not plain weights"),
        ([torch.ones(1)], "not a state dict"),
        ({"w": torch.ones(1, device="meta")}, "meta device"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
    ],
)
def test_a_pickle_that_is_not_plain_weights_is_refused(saved, cause, tmp_path):
    torch.save(saved, tmp_path / "model.pt")
    refused(tmp_path, "model.pt", cause)


def test_a_trainers_objects_beside_the_weights_are_passed_over(tmp_path):
    torch.save({"w": torch.ones(1), "args": argparse.Namespace()}, tmp_path / "model.pt")
    assert list(open_weights(tmp_path)[0].tensors) == ["w"]


def test_a_damaged_distributed_checkpoint_is_refused(tmp_path):
    dcp.save(sample(), checkpoint_id=tmp_path)
    data, metadata = tmp_path / "__0_0.distcp", tmp_path / ".metadata"
    data.write_bytes(data.read_bytes()[:-1])
    refused(tmp_path, data.name, "truncated")
    data.unlink()
    refused(tmp_path, data.name, "missing")
    metadata.write_bytes(pickle.dumps(argparse.Namespace()))
    refused(tmp_path, ".metadata", "argparse.Namespace")
    metadata.rename(data)
    refused(tmp_path, "never finished")


def test_a_file_that_another_process_rewrites_is_refused(tmp_path):
    save_file(sample(), tmp_path / "model.safetensors")
    source = open_weights(tmp_path)[0].tensors["a.weight"]
    subprocess.run(["cp", __file__, tmp_path / "model.safetensors"], check=True)
    with pytest.raises(WeightsError, match=r"changed the file|truncated"):
        read(source)


def test_arguments_that_name_no_weights_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path / "typo"))):
        open_weights(str(tmp_path / "typo"))
    with pytest.raises(TypeError, match="not Linear"):
        open_weights(torch.nn.Linear(1, 1))
    for nothing in ([], ""):
        with pytest.raises(ValueError, match="names nothing"):
            open_weights(nothing)
