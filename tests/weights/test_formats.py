import argparse
import json
import math
import sys
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from paraminit import WeightsError
from paraminit.base.boxes import boxes_of_range, shape_of, whole
from paraminit.weights import files, hub, open_weights
from tests.weights.common import (
    READS_OLD_FORMAT,
    assert_same,
    bytes_read,
    contents,
    read,
    sample,
    save_shards,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVERS = {
    "safetensors": lambda state, at: save_file(state, at / "anything.safetensors"),
    "index": lambda state, at: save_shards(at, state),
    "no index": lambda state, at: save_shards(at, state, index=False),
    "diffusers": lambda state, at: save_shards(at, state, "diffusion_pytorch_model"),
    "bin index": lambda state, at: save_shards(at, state, "pytorch_model", ".bin"),
    "pt": lambda state, at: torch.save(state, at / "last.pt"),
    "dcp": lambda state, at: dcp.save(state, checkpoint_id=at),
}


@pytest.mark.parametrize("format", SAVERS)
def test_a_folder_gives_back_what_was_saved(format, tmp_path):
    SAVERS[format](sample(), tmp_path)
    assert_same(contents(tmp_path), sample())
    assert open_weights(tmp_path)[0].notes == []


def test_the_usual_name_wins_over_variants_and_trainer_files(tmp_path):
    save_file(sample(), tmp_path / "diffusion_pytorch_model.safetensors")
    save_file({"x": torch.ones(1)}, tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    assert_same(contents(tmp_path), sample())


def test_a_format_is_known_by_its_content(tmp_path):
    save_file(sample(), tmp_path / "weights.bin")
    torch.save(sample(), tmp_path / "weights.safetensors")
    assert_same(contents(tmp_path / "weights.bin"), sample())
    assert_same(contents(tmp_path / "weights.safetensors"), sample())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_is_read(encoding, tmp_path):
    text = json.dumps({"weight_map": save_shards(tmp_path, sample())}, indent=1)
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert_same(contents(path), sample())


def test_a_trainers_nested_dict_is_flattened(tmp_path):
    torch.save({"epoch": 3, "model": sample(), "history": [1.0]}, tmp_path / "last.ckpt")
    assert_same(contents(tmp_path), {f"model.{key}": value for key, value in sample().items()})


def test_views_and_parameters_in_a_pickle_keep_their_values(tmp_path):
    base = torch.arange(120.0).view(4, 5, 6)
    state = {
        "permuted": base.permute(2, 0, 1),
        "strided": base[1:, ::2, 3],
        "expanded": base[2, 1].expand(3, 6),
        "parameter": torch.nn.Parameter(base + 1),
        "fp8": base.to(torch.float8_e4m3fn),
    }
    torch.save(state, tmp_path / "views.pt")
    assert open_weights(tmp_path)[0].notes == []
    found = contents(tmp_path)
    assert all(torch.equal(found[key].float(), state[key].float()) for key in state)


@pytest.mark.parametrize("kind", ["legacy", "deflated", "stored", "conjugate"])
def test_only_a_pickle_that_cannot_be_read_in_place_is_read_whole_and_says_so(kind, tmp_path):
    state, path = sample(), tmp_path / "old.pt"
    if kind == "conjugate":
        state["z"] = torch.tensor([1 + 2j]).conj()
    torch.save(state, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "legacy" and not READS_OLD_FORMAT:
        with pytest.raises(WeightsError, match=r"before torch 1\.6"):
            contents(path)
        return
    if kind in ("deflated", "stored"):
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", getattr(zipfile, f"ZIP_{kind.upper()}")) as archive:
            for name, data in records.items():
                archive.writestr(name, data)
    assert_same(contents(path), state)
    assert any("read whole" in note for note in open_weights(path)[0].notes) == (kind != "stored")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    values = torch.randn(6, 9, 11, generator=torch.Generator().manual_seed(0))
    state = {"plain": values, "permuted": values.permute(1, 2, 0).contiguous().permute(2, 0, 1)}
    path = tmp_path_factory.mktemp("cube") / "cube.pt"
    torch.save(state, path)
    return values, list(open_weights(path)[0].tensors.values())


@settings(max_examples=150)
@given(data=st.data())
def test_any_box_lands_in_any_layout_and_dtype(cube, data):
    values, sources = cube
    ends = [data.draw(st.lists(st.integers(0, n), min_size=2, max_size=2)) for n in values.shape]
    region = tuple(slice(*sorted(pair)) for pair in ends)
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    order, margin = data.draw(st.permutations(range(3))), data.draw(st.integers(0, 1))
    padded = [size + margin for size in shape_of(region)]
    memory = torch.empty_permuted(padded, order, dtype=dtype).zero_()
    expected = memory.clone()
    expected[whole(shape_of(region))] = values[region]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "STAGED_BYTES", data.draw(st.sampled_from([4, 40, 400, 4000])))
        patch.setattr(files, "GAP_BYTES", data.draw(st.sampled_from([4, 40, 4000])))
        data.draw(st.sampled_from(sources)).read(region, memory[whole(shape_of(region))])
    assert torch.equal(memory, expected)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_flat_range_is_a_few_boxes(shape, data):
    numbers = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.numel())) for _ in range(2))
    boxes = list(boxes_of_range(shape, start, stop))
    assert [n for box in boxes for n in numbers[box].flatten().tolist()] == [*range(start, stop)]
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
@pytest.mark.parametrize("format", ["safetensors", "pt", "dcp"])
@pytest.mark.parametrize("region", [(slice(8, 12), slice(0, 8192)), (slice(0, 64), slice(0, 512))])
def test_a_sixteenth_of_the_rows_or_columns_costs_a_sixteenth_of_the_bytes(
    format, region, tmp_path
):
    values = torch.randn(64, 8192)
    SAVERS[format]({"w": values}, tmp_path)
    read(open_weights(tmp_path)[0].tensors["w"], region)  # imports read files too
    before = bytes_read()
    found = read(open_weights(tmp_path)[0].tensors["w"], region)
    assert bytes_read() - before < values.nbytes / 16 + 40_000
    assert torch.equal(found, values[region])


def test_only_what_cannot_be_a_local_path_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert all(map(hub.is_model_id, ["gpt2", "org/name-1.5B", "org/name/unet@refs/pr/1"]))
    assert not any(map(hub.is_model_id, ["runs/typo", "./x", "/x/y", "out/model.pt", "~/x"]))


def test_a_sharded_subfolder_is_found_in_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "models--owner--name", "a" * 40
    (folder := repo / "snapshots" / commit / "unet").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "v2").write_text(commit)
    save_shards(folder, sample(), "diffusion_pytorch_model")
    assert_same(contents("owner/name/unet@v2"), sample())
    with pytest.raises(WeightsError, match="owner/name: there is no such file or folder, and"):
        open_weights("owner/name")
