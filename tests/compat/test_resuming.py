"""What resuming reads of the private parts of torch's optimizers, Accelerate and `Trainer`."""

import importlib.util

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from paraminit._compat import accelerator_state, targets, torch_optim, zero_splits
from paraminit._compat.torch_optim import has_load_hooks
from tests.ranks import run_ranks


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


def two_groups():
    groups = [{"params": p, "lr": p.numel()} for p in torch.nn.Linear(2, 1).parameters()]
    return torch.optim.SGD(groups, momentum=0.5)


def test_the_lists_of_torch_s_schedulers_are_known():
    kinds = torch.optim.lr_scheduler
    made = [
        kinds.LambdaLR(two_groups(), lambda step: 1.0),
        kinds.ReduceLROnPlateau(two_groups()),
        kinds.CyclicLR(two_groups(), 0.1, 1.0),
        kinds.ChainedScheduler([kinds.StepLR(two_groups(), 1)]),
    ]
    lists = {k for each in made for k, v in each.state_dict().items() if isinstance(v, list)}
    assert lists == {*torch_optim.BY_GROUP, torch_optim.INNER}


def test_a_moved_lambda_scheduler_is_as_if_it_had_stepped():
    moved, stepped = (
        torch.optim.lr_scheduler.LambdaLR(two_groups(), lambda step: 0.5**step) for _ in range(2)
    )
    for _ in range(3):
        stepped.optimizer.step()
        stepped.step()
    assert torch_optim.move_lambdas_to(moved, 3) == stepped.get_last_lr()
    assert moved.state_dict() == stepped.state_dict()
    assert torch_optim.is_of_stateless_lambdas(moved.state_dict())


def test_deepspeed_s_scheduler_saves_one_less_than_its_steps():
    from deepspeed.runtime.lr_schedules import WarmupLR

    (scheduler := WarmupLR(two_groups())).step()
    assert scheduler.state_dict() == {torch_optim.DEEPSPEED_POSITION: 0}


@pytest.mark.parametrize("name", targets.TRAINER_RESUME_METHODS)
def test_trainer_defines_the_methods_of_a_resume(name):
    assert getattr(transformers.Trainer, name).__module__ == targets.TRAINER_LOAD.module


def test_trainer_needs_no_fsdp_loader_without_accelerate(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not any(target.is_needed for target in targets.LOAD_FSDP_MODEL)


def test_the_degrees_and_tied_layers_of_a_deepspeed_engine_are_seen():
    pytest.importorskip("deepspeed")
    run_ranks(2, _check_splits)


def _check_splits():
    from tests.engines.deepspeed_layouts import LAYOUTS

    engine, rank = LAYOUTS["pipeline"].start(1), torch.distributed.get_rank()
    assert zero_splits.of(engine) == (2, 1, False, False)
    assert zero_splits.model_rank(engine) == rank and zero_splits.expert_degree(engine) == 1
    assert zero_splits.tied_layers(engine) == dict.fromkeys((0, 5), "tied_modules.embed.")
    assert zero_splits.own_layers(engine) == range(3 * rank, 3 * rank + 3)
    assert len(zero_splits.repeated_parameters(engine)) == rank
