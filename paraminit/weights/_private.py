"""This folder's use of torch's private API. tests/weights/test_private.py notices when it moves."""

import torch

# The classes in a distributed checkpoint's `.metadata` that have no public name.
DCP_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
}


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Where the storage lies in its archive, for a tensor loaded with `map_location="meta"`."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
