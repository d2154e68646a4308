import importlib

import torch

from paraminit._compat import torch_dist, torch_tensor


def test_a_meta_load_tells_where_each_storage_lies(tmp_path):
    torch.save(torch.tensor(list(b"here"), dtype=torch.uint8), tmp_path / "x.pt")
    offset = torch_tensor.checkpoint_offset(torch.load(tmp_path / "x.pt", "meta"))
    assert (tmp_path / "x.pt").read_bytes()[offset:].startswith(b"here")


def test_the_private_classes_of_distributed_metadata_exist():
    assert all(hasattr(importlib.import_module(at), name) for at, name in torch_dist.DCP_GLOBALS)
