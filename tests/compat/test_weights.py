import functools
import importlib
import inspect
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from paraminit._compat import file_writers, targets, torch_dist, torch_tensor


def test_a_meta_load_tells_where_each_storage_lies(tmp_path):
    torch.save(torch.tensor(list(b"here"), dtype=torch.uint8), tmp_path / "x.pt")
    offset = torch_tensor.checkpoint_offset(torch.load(tmp_path / "x.pt", "meta"))
    assert (tmp_path / "x.pt").read_bytes()[offset:].startswith(b"here")


def test_the_private_classes_of_distributed_metadata_exist():
    assert all(hasattr(importlib.import_module(at), name) for at, name in torch_dist.DCP_GLOBALS)


def test_torch_save_opens_a_path_through_the_function_that_is_watched(tmp_path):
    owner, name = next(file_writers.native_writers())
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as opened:
        torch.save(1, tmp_path / "x.pt")
    assert str(opened.call_args.args[1]) == str(tmp_path / "x.pt")


def test_safetensors_is_watched_unless_it_renames_a_new_file(tmp_path):
    save_file({"x": torch.ones(1)}, path := tmp_path / "x.safetensors")
    with path.open("rb") as old:
        save_file({"x": torch.zeros(1)}, path)
        is_in_place = old.read() == path.read_bytes()
    assert is_in_place == ("serialize_file" in dict(file_writers.native_writers()).values())


@pytest.mark.parametrize("target", targets.CONFIG_READERS, ids=str)
def test_a_config_reader_takes_the_folder_first(target):
    module = importlib.import_module(target.module)
    reader = functools.reduce(getattr, target.name.split("."), module)
    assert next(iter(inspect.signature(reader).parameters)) == target.parameters[0]
