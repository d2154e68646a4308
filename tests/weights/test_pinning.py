"""Plain code is done with a file when its load returns, and lazy tensors behave as if they were."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import paraminit
from paraminit.weights import pinning, places
from paraminit.weights.files import File
from tests.oracle import assert_same, lazily, plainly
from tests.ranks import run_ranks


def build():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3))


def other_state():
    return {key: value + 1 for key, value in build().state_dict().items()}


@pytest.fixture(params=["descriptor", "mapping"], autouse=True)
def held_by(request, monkeypatch):
    if request.param == "mapping":
        monkeypatch.setattr(pinning, "MAX_DESCRIPTOR", 0)


def loaded_from(path):
    path.parent.mkdir(exist_ok=True)
    torch.save(plainly(build).state_dict(), path)
    paraminit.load(model := lazily(build), path)
    assert paraminit.is_lazy(model)
    return model


def replace(path):
    torch.save(other_state(), path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def touch_and_save_over(path):
    os.utime(path, (1, 1))
    torch.save(other_state(), path)


CHANGES = {
    "remove its folder": lambda path: shutil.rmtree(path.parent),
    "rename its folder": lambda path: path.parent.rename(path.parent.with_name("best")),
    "replace": replace,
    "torch.save": lambda path: torch.save(other_state(), path),
    "save_file": lambda path: save_file(other_state(), path),
    "write": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "truncate": lambda path: os.truncate(path, 10),
    "copy over": lambda path: shutil.copyfile(__file__, path),
    "touch": touch_and_save_over,
}
if hasattr(torch.jit, "script"):
    CHANGES["torch.jit.save"] = lambda path: torch.jit.script(build()).save(f=str(path))


@pytest.mark.parametrize("change", CHANGES)
def test_what_the_script_does_to_the_file_changes_no_value(change, tmp_path):
    model = loaded_from(path := tmp_path / "run" / "last.pt")
    CHANGES[change](path)
    paraminit.materialize(model)
    assert_same(model, plainly(build))
    assert len(list(tmp_path.glob("*/*"))) <= 1  # a copy has no name


def test_a_link_that_is_pointed_elsewhere_changes_no_value(tmp_path):
    paraminit.save(plainly(build), tmp_path / "step-1", max_shard_size=100)
    paraminit.save(build(), tmp_path / "step-2", max_shard_size=100)
    (latest := tmp_path / "latest").symlink_to("step-1")
    paraminit.load(model := lazily(build), latest)
    latest.unlink()
    latest.symlink_to("step-2")
    paraminit.materialize(model)
    assert_same(model, plainly(build))


def resume(path):
    with paraminit.InitContext(lazy=True):
        model, saved = build(), torch.load(path)
        model.load_state_dict(saved["model"])
    paraminit.materialize(model)
    assert paraminit.is_lazy(saved["moment"])
    return {"model": model.state_dict(), "moment": saved["moment"]}


def test_a_checkpoint_can_be_saved_over_with_its_own_lazy_tensors(tmp_path):
    state = {"model": build().state_dict(), "moment": torch.rand(99)}
    torch.save(state, path := tmp_path / "last.pt")
    torch.save(resume(path), path)
    torch.testing.assert_close(torch.load(path), state, rtol=0, atol=0)


def test_a_checkpoint_that_another_process_has_changed_is_not_destroyed(tmp_path):
    torch.save({"model": build().state_dict(), "moment": torch.rand(99)}, path := tmp_path / "x.pt")
    state, before = resume(path), path.read_bytes()
    subprocess.run(["touch", "-t", "200001010000", path], check=True)
    with pytest.raises(OSError, match="Save under another name"):
        torch.save(state, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["last.pt", "renamed.pt", "removed.pt"])
def test_a_file_that_another_process_rewrites_in_place_is_an_error(name, tmp_path):
    model = loaded_from(tmp_path / "last.pt")
    path = (tmp_path / "last.pt").rename(tmp_path / name)
    subprocess.run([sys.executable, "-Sc", "import sys; open(sys.argv[1], 'a').write(' ')", path])
    if name == "removed.pt":
        path.unlink()
    with pytest.raises(paraminit.WeightsError, match="changed the file after it was opened"):
        paraminit.materialize(model)


def test_a_removed_file_that_could_not_be_watched_is_never_read_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "MAX_DESCRIPTOR", 0)
    with mock.patch.object(pinning.Watch, "of", return_value=None):
        model = loaded_from(path := tmp_path / "last.pt")
    path.unlink()
    with pytest.raises(paraminit.WeightsError, match="Raise `ulimit -n`"):
        paraminit.materialize(model)


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_forked_worker_reads_a_removed_file_as_its_parent_does(is_rewritten, tmp_path):
    (code,) = run_ranks(
        1, read_in_a_fork, tmp_path, pinning.MAX_DESCRIPTOR, is_rewritten, backend=None
    )
    assert code == is_rewritten


def read_in_a_fork(folder, max_descriptor, is_rewritten):
    with mock.patch.object(pinning, "MAX_DESCRIPTOR", max_descriptor):
        (path := folder / "file").write_bytes(b"values")
        pin = pinning.Pin.of(path)
    if is_rewritten:
        subprocess.run(["truncate", "--size", "7", path], check=True)
    path.unlink()
    if not (child := os.fork()):
        try:
            with pin.open() as stream:
                values = stream.read()
        except pinning.FileChanged:
            os._exit(1)
        os._exit(0 if values == b"values" else 2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def holds(path):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return str(path) in links or str(path) in Path("/proc/self/maps").read_text()


def test_a_file_is_let_go_when_nothing_lazy_is_left(tmp_path):
    save_file(build().state_dict(), path := tmp_path / "model.safetensors")
    with paraminit.InitContext(lazy=True):
        (model := build()).load_state_dict(load_file(path))
    assert holds(path)
    paraminit.materialize(model)
    gc.collect()
    assert not holds(path)


def test_only_one_file_or_one_blob_of_the_hub_is_one_place(tmp_path):
    paths = [tmp_path / cache / "blobs" / name for name in ("a" * 64, "b") for cache in "xy"]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("equal")
        os.utime(path, (1, 1))
    (tmp_path / "link").symlink_to(paths[3])
    blob, same_blob, file, copy, link = (File(path).place for path in (*paths, tmp_path / "link"))
    assert blob == same_blob and file != copy and copy == link


@pytest.mark.parametrize(("kind", "is_shared"), [("nfs4", True), ("ext4", False)])
def test_machines_share_the_files_of_a_network_mount_only(kind, is_shared):
    def volume_on(machine):
        def read_text(path, **options):
            mounts = f"36 25 0:{machine} / /data rw shared:1 - {kind} source rw"
            return mounts if path.name == "mountinfo" else f"boot {machine}"

        with mock.patch.object(Path, "read_text", read_text):
            return places._volume.__wrapped__(os.makedev(0, machine))

    assert (volume_on(1) == volume_on(2)) == is_shared
