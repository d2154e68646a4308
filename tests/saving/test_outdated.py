"""What `convert` needs of a save: a note in the header, and the removal of outdated files."""

import pytest
import torch
from safetensors import safe_open

from paraminit.saving import streaming
from paraminit.saving.contents import Contents
from paraminit.saving.writer import write_folder


def write(folder, **fields):
    write_folder(lambda: Contents({"model": {"weight": torch.ones(2)}}, **fields), folder, "5GB")


def test_outdated_files_leave_only_if_the_save_succeeds(tmp_path, monkeypatch):
    for name in ("old.txt", "kept.txt"):
        (tmp_path / name).write_text(name)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(streaming.Streams, "write", lambda *_: 1 / 0)
        write(tmp_path, outdated=lambda folder: ["old.txt"])
    assert (tmp_path / "old.txt").exists()
    write(tmp_path, outdated=lambda folder: ["old.txt"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.txt", "model.safetensors"]


def test_the_header_takes_more_metadata(tmp_path):
    write(tmp_path, header={"a": "b"})
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "a": "b"}
