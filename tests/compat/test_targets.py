"""Each patch of `enable()` fails here when its target moves."""

import importlib
import types

import pytest
from torch import nn
from torch._subclasses import FakeTensorMode

from paraminit._compat import frames, targets
from paraminit.integrations.trainers import switch
from paraminit.integrations.trainers.wrappers import patch_for


@pytest.mark.parametrize("target", switch.TABLE, ids=str)
def test_the_target_is_there_and_takes_its_parameters(target):
    pytest.importorskip(target.library)
    if not target.is_needed:
        pytest.skip("this release does not need the patch")
    importlib.import_module(target.module)
    assert patch_for(target).name == target.name.rpartition(".")[2]


def test_a_dispatch_mode_is_seen():
    with FakeTensorMode():
        assert targets.has_dispatch_mode()
    assert not targets.has_dispatch_mode()


def test_the_buffers_that_fsdp1_has_sent_are_seen(monkeypatch):
    from torch.distributed.fsdp import _init_utils

    for name in ("_sync_params_and_buffers", "_check_module_states_for_sync_module_states"):
        monkeypatch.setattr(_init_utils, name, lambda *args, **kwargs: None)
    model = nn.BatchNorm1d(1)
    assert not targets.fsdp1_has_sent(model.running_mean)
    _init_utils._sync_module_params_and_buffers(model, [], None)
    assert targets.fsdp1_has_sent(model.running_mean)


def test_a_load_by_trl_is_seen(monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    config = types.SimpleNamespace(to_dict=dict)
    monkeypatch.setattr(utils.AutoConfig, "from_pretrained", lambda *args, **kwargs: config)
    asking = types.SimpleNamespace(from_pretrained=lambda *_, **__: frames.is_trl_loading())
    assert utils.create_model_from_path("name", asking, device_map=None)
    assert not asking.from_pretrained()


def test_the_scripts_line_is_found_through_an_installed_library():
    library = types.FunctionType(
        (lambda: frames.script_site()).__code__.replace(co_filename=pytest.__file__),
        {"__name__": "library", "frames": frames},
    )
    assert library() == frames.user_site()
