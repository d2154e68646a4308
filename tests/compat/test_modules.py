import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

from paraminit._compat import torch_module


def test_modules_keep_their_members_where_we_look():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert list(torch_module.children_of(model)) == ["0"]
    assert list(torch_module.parameters_of(model[0])) == ["weight", "bias"]
    assert "running_mean" in torch_module.buffers_of(model[0])


def test_wrappers_hold_their_child_under_a_name_that_we_know():
    wrappers = checkpoint_wrapper(nn.ReLU()), torch.compile(nn.ReLU(), backend="eager")
    names = [name for wrapper in wrappers for name in torch_module.children_of(wrapper)]
    assert (FSDP_WRAPPED_MODULE, *names) == torch_module.WRAPPED_CHILDREN


def test_the_parameter_table_and_extra_state_have_the_names_that_we_know():
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return 1

    assert "weight" in vars(Stateful(1, 1))[torch_module.PARAMETER_TABLE]
    assert torch_module.EXTRA_STATE_KEY in Stateful(1, 1).state_dict()
