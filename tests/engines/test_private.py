"""The private parts of torch that paraminit.engines reads are where it expects them."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp import _flat_param
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from paraminit.engines import _private


def test_dtensors():
    assert "_local_tensor" in DTensor.__slots__
    assert _private.pieces_of(_StridedShard(0, split_factor=3)) == 3
    assert _private.pieces_of(Shard(0)) == 1


def test_modules_and_their_wrappers():
    norm = nn.BatchNorm1d(2)
    assert list(_private.tensors_of(norm)) == list(norm.state_dict())
    wrappers = {
        "OptimizedModule": torch.compile(norm, backend="eager"),
        "ActivationWrapper": checkpoint_wrapper.checkpoint_wrapper(norm),
    }
    for name, key in _private.WRAPPED_MODULE_KEYS.items():
        assert name in [cls.__name__ for cls in type(wrappers[name]).__mro__]
        assert dict(wrappers[name].named_children()) == {key: norm}


def test_fsdp1s_flat_parameter():
    fields = {"_param_infos", "_shapes", "_shard_param_infos", "_shared_param_infos"}
    assert fields | {"_local_shard"} <= set(_flat_param.FlatParameter.__annotations__)
