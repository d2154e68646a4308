"""Each patch of `enable()` fails here when its target moves."""

import importlib
import types

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from paraminit._compat import frames, targets
from paraminit.integrations.trainers import switch
from paraminit.integrations.trainers.wrappers import patch_for


@pytest.mark.parametrize("target", switch.TABLE, ids=str)
def test_the_target_is_there_and_takes_its_parameters(target):
    pytest.importorskip(target.library)
    importlib.import_module(target.module)
    assert patch_for(target).name == target.name.rpartition(".")[2]


def test_a_dispatch_mode_is_seen():
    with FakeTensorMode():
        assert targets.has_dispatch_mode()
    assert not targets.has_dispatch_mode()


def test_what_ddp_is_told_to_ignore_is_seen():
    model = nn.Linear(1, 1)
    assert not targets.ddp_skips_tensors(model)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["bias"]
    )
    assert targets.ddp_skips_tensors(model)


def test_the_scripts_line_is_found_through_an_installed_library():
    library = types.FunctionType(
        (lambda: frames.script_site()).__code__.replace(co_filename=pytest.__file__),
        {"__name__": "library", "frames": frames},
    )
    assert library() == frames.user_site()
