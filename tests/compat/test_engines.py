"""The private parts of torch that the engines read are where it expects them."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp import _flat_param
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from paraminit import engines
from paraminit._compat import torch_dist
from paraminit.modules.holdings import registered


def test_dtensors():
    assert "_local_tensor" in DTensor.__slots__
    assert torch_dist.pieces_of(_StridedShard(0, split_factor=3)) == 3
    assert torch_dist.pieces_of(Shard(0)) == 1


def test_modules_and_their_wrappers():
    norm = nn.BatchNorm1d(2)
    assert [held.key for held in registered([("", norm)])] == list(norm.state_dict())
    wrappers = torch.compile(norm, backend="eager"), checkpoint_wrapper.checkpoint_wrapper(norm)
    for wrapper in wrappers:
        assert engines.without_wrappers(wrapper) is norm


def test_fsdp1s_flat_parameter():
    fields = {"_param_infos", "_shapes", "_shard_param_infos", "_shared_param_infos"}
    assert fields | {"_local_shard"} <= set(_flat_param.FlatParameter.__annotations__)


def test_fsdp1s_name_for_its_flat_parameter():
    from torch.distributed.fsdp.fully_sharded_data_parallel import FLAT_PARAM

    assert torch_dist.FLAT_PARAMETER == FLAT_PARAM
