"""What resuming reads of the private parts of torch's optimizers, Accelerate and `Trainer`."""

import importlib.util

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from paraminit._compat import accelerator_state, targets
from paraminit._compat.torch_optim import has_load_hooks


@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizer_s_load_hooks_are_seen(when):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    assert not has_load_hooks(optimizer)
    getattr(optimizer, f"register_load_state_dict_{when}_hook")(print)
    assert has_load_hooks(optimizer)


def test_what_an_accelerator_has_prepared_is_seen(request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    each = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert accelerator_state.prepared(accelerator) == tuple([one] for one in each)
    assert not accelerator_state.has_load_hooks(accelerator)
    accelerator.register_load_state_pre_hook(print)
    assert accelerator_state.has_load_hooks(accelerator)


@pytest.mark.parametrize("name", targets.TRAINER_RESUME_METHODS)
def test_trainer_defines_the_methods_of_a_resume(name):
    assert getattr(transformers.Trainer, name).__module__ == targets.TRAINER_LOAD.module


def test_trainer_needs_no_fsdp_loader_without_accelerate(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not any(target.is_needed for target in targets.LOAD_FSDP_MODEL)
