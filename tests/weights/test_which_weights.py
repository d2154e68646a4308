"""A source gives the weights that were meant, or an error."""

import hashlib
import http.server
import json
import os
import resource
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

from paraminit import WeightsError, load
from tests.ranks import run_ranks
from tests.weights.common import save_shards

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OLD, NEW = {"weight": torch.zeros(4, 4)}, {"weight": torch.ones(4, 4)}
WRITERS = {
    "dcp": lambda state, folder: dcp.save(state, checkpoint_id=folder),
    "safetensors": lambda state, folder: save_file(state, folder / "model.safetensors"),
    "bin": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
}


def loaded(weights, **options):
    load(layer := nn.Linear(4, 4, bias=False), weights, **options)
    return layer.weight.detach()


@pytest.mark.parametrize("kinds", [("dcp", "safetensors"), ("safetensors", "bin"), ("bin", "dcp")])
def test_a_folder_with_two_saves_loads_only_if_they_agree(kinds, tmp_path):
    first, second = (WRITERS[kind] for kind in kinds)
    first(OLD, tmp_path)
    second(NEW, tmp_path)
    with pytest.raises(WeightsError, match=r"two saves.*different values"):
        loaded(tmp_path)
    first(NEW, tmp_path)
    assert loaded(tmp_path).all()


def test_two_saves_that_differ_in_one_value_are_refused(tmp_path):
    WRITERS["dcp"](state := {"weight": torch.rand(30, 40)}, tmp_path)
    WRITERS["safetensors"](rounded := {"weight": state["weight"].bfloat16()}, tmp_path)
    load(layer := nn.Linear(40, 30, bias=False), tmp_path)
    assert torch.equal(layer.weight, state["weight"])
    rounded["weight"][7, 7] += 1
    WRITERS["safetensors"](rounded, tmp_path)
    with pytest.raises(WeightsError, match=r"two saves.*weight has different values"):
        load(layer, tmp_path)


def test_a_pickle_is_passed_over_only_where_from_pretrained_would_do_that(tmp_path):
    WRITERS["safetensors"](state := {"weight": torch.rand(30, 40)}, tmp_path)
    (other := state["weight"].clone())[7, 7] += 1
    WRITERS["bin"]({"weight": other}, tmp_path)
    with pytest.raises(WeightsError, match=r"two saves.*weight has different values"):
        load(layer := nn.Linear(40, 30, bias=False), tmp_path)
    (tmp_path / "config.json").write_text("{}")
    WRITERS["bin"]({"weight": -other}, tmp_path)
    assert "not pytorch_model.bin" in " ".join(load(layer, tmp_path).notes)
    assert torch.equal(layer.weight, state["weight"])
    save_shards(tmp_path, {"weight": other, "unused": torch.ones(1)})
    with pytest.raises(WeightsError, match=r"two saves.*index.*weight has different values"):
        load(layer, tmp_path)


def save_in_other_layouts(folder):
    dcp.save(NEW, checkpoint_id=folder / "alone", use_collectives=False)
    kind = SerializationFormat.SAFETENSORS
    dcp.save(NEW, storage_writer=dcp.FileSystemWriter(folder / "other", serialization_format=kind))


def test_distributed_saves_without_collectives_or_as_safetensors_load(tmp_path):
    run_ranks(2, save_in_other_layouts, tmp_path)
    assert loaded(tmp_path / "alone").all() and loaded(tmp_path / "other").all()


@pytest.mark.parametrize("companions", [{"weight.absmax": torch.ones(1)}, {}])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("on_mismatch", ["error", "init", "overlap"])
def test_packed_4_bit_codes_are_never_taken_for_weights(companions, dtype, on_mismatch):
    codes = torch.arange(8, dtype=torch.uint8).view(dtype).reshape(-1, 1)
    with pytest.raises(WeightsError, match="quantized"):
        loaded({"weight": codes, **companions}, on_mismatch=on_mismatch, strict=False)


class Hub(http.server.BaseHTTPRequestHandler):
    """Has `server.files`, and answers with `server.status` when asked for the safetensors one."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        data = self.server.files.get(name, b"")
        status = self.server.status if name == "model.safetensors" else 200 if data else 404
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    torch.save(OLD, tmp_path / "old.bin")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        old = (tmp_path / "old.bin").read_bytes()
        server.files = {"model.safetensors": save(NEW), "pytorch_model.bin": old}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = huggingface_hub.hf_hub_download
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k, **place)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_only_no_such_file_leads_to_another_file_of_a_hub_repository(hub):
    for hub.status in (429, 500, 503, 403):
        with pytest.raises(WeightsError, match=str(hub.status)):
            loaded("someone/model")
    hub.status = 200
    assert loaded("someone/model").all()
    hub.status = 404
    assert not loaded("someone/other").any()


def write_safetensors(path, header, size):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)  # sparse


def load_with_little_address_space(folder):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), resource.RLIM_INFINITY))
    assert not loaded(folder / "big.safetensors", strict=False).any()
    with pytest.raises(WeightsError, match=r"huge\.index\.json.*too many"):
        loaded(folder / "huge.index.json")


def test_files_larger_than_the_address_space_are_never_mapped_or_read_whole(tmp_path):
    size = 8 << 30
    weight = {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 64]}
    rest = {"dtype": "U8", "shape": [size], "data_offsets": [64, 64 + size]}
    write_safetensors(tmp_path / "big.safetensors", {"weight": weight, "rest": rest}, 64 + size)
    (tmp_path / "huge.index.json").write_text("{")
    os.truncate(tmp_path / "huge.index.json", size)
    run_ranks(1, load_with_little_address_space, tmp_path, backend=None)


@pytest.mark.parametrize("header", [{"weight": ["F32", [4, 4], [0, 64]]}, {"weight": None}, [1]])
def test_a_header_of_another_structure_is_refused(header, tmp_path):
    write_safetensors(tmp_path / "odd.safetensors", header, 64)
    with pytest.raises(WeightsError, match=r"odd\.safetensors.*header"):
        loaded(tmp_path)


def test_a_state_dict_may_contain_itself(tmp_path):
    state = dict(NEW)
    state["self"] = state
    torch.save(state, tmp_path / "model.pt")
    assert loaded(state).all() and loaded(tmp_path).all()
