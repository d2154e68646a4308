"""`Accelerator.load_state` and DeepSpeed's `load_checkpoint` with the line."""

import functools

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from torch import nn

import paraminit
from tests.ranks import run_cases
from tests.resuming.common import layers, train
from tests.resuming.sweep import on_gpus
from tests.resuming.trainers import fsdp_settings, script
from tests.zero import start_engine, zero_config


class Loop:
    """Every rank takes the same batch. Call it inside `script`."""

    def __init__(self, engine, seed, make=layers, **options):
        if engine.startswith("fsdp"):
            version, settings = fsdp_settings(engine)
            settings |= {"use_orig_params": True} if version == 1 else {}
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(version, **settings)
        elif engine.startswith("zero"):
            config = zero_config(int(engine[4])) | {"gradient_accumulation_steps": 1}
            options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
        self.accelerator = Accelerator(step_scheduler_with_optimizer=False, **options)
        optimizer = torch.optim.AdamW((model := make(seed)).parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        prepared = self.accelerator.prepare(model, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = prepared

    def steps(self, count=2):
        losses = []
        for step in range(count):
            inputs = torch.linspace(-1, step, 10, device=self.accelerator.device).view(2, 5)
            self.accelerator.backward(loss := self.model(inputs).square().mean())
            for each in (self.optimizer.step, self.scheduler.step, self.optimizer.zero_grad):
                each()
            losses.append(loss.item())
        return losses


def saved(engine, folder, seed=0):
    """The losses after the save."""
    with script(enabled=False):
        (loop := Loop(engine, seed)).steps()
        loop.accelerator.save_state(folder)
        return loop.steps(3)


def resumed(engine, folder, enabled=True, hook=None, make=layers, **keywords):
    with script(enabled) as said:
        loop = Loop(engine, 1, make)
        if hook:
            loop.accelerator.register_load_state_pre_hook(functools.partial(hook, loop))
        loop.accelerator.load_state(folder, **keywords)
        losses = loop.steps(3)
    return losses, said.restored()


def load_state_goes_on(before, afters, folder):
    expected = saved(before, folder)
    for after in afters:
        losses, lines = resumed(after, folder)
        assert losses == pytest.approx(expected, rel=1e-4), after
        assert len(lines) == (not dist.get_rank())


def a_folder_that_was_saved_over_is_left_to_stock(first, second, folder):
    saved(first, folder, seed=2)
    expected = saved(second, folder)
    assert resumed(second, folder) == resumed(second, folder, enabled=False) == (expected, [])
    other = "zero3" if first.startswith("zero") else first
    assert resumed(other, folder)[0] == pytest.approx(expected, rel=1e-4)


def keywords_leave_the_optimizer_out(folder):
    expected = saved("zero2", folder)
    for keywords in ({"load_module_only": True}, {"load_optimizer_states": False}):
        stock, _ = resumed("zero2", folder, enabled=False, **keywords)
        assert stock[0] == expected[0] and stock[1] != pytest.approx(expected[1], rel=1e-3)
        assert resumed("zero2", folder, **keywords) == (stock, [])
        for after in ("zero3", "ddp"):
            assert resumed(after, folder, **keywords)[0] == pytest.approx(stock, rel=1e-4), after


def with_buffer(seed):
    (model := layers(seed))[1].register_buffer("extra", torch.zeros(5))
    return model


def strict_decides_on_a_missing_tensor(folder):
    expected = saved("zero2", folder)
    with pytest.raises(paraminit.WeightsError, match=r"missing: 1\.extra"):
        resumed("ddp", folder, make=with_buffer, strict=True)
    losses, _ = resumed("ddp", folder, make=with_buffer, strict=False)
    assert losses == pytest.approx(expected, rel=1e-4)


def a_pre_hook_comes_first_and_may_take_the_model(folder):
    def take(loop, models, _):
        assert models == [loop.model.module] and not loop.optimizer.state
        for parameter in models.pop().parameters():
            nn.init.zeros_(parameter)

    def look(loop, models, _):
        assert models == [] and loop.optimizer.state and loop.scheduler.scheduler.last_epoch == 0

    expected = saved("zero3", folder)
    with script(enabled=True):
        loop = Loop("ddp", 1)
        loop.accelerator.register_load_state_pre_hook(functools.partial(take, loop))
        loop.accelerator.load_state(folder)
        assert not any(parameter.any() for parameter in loop.model.parameters())
        assert [each["step"] for each in loop.optimizer.state.values()] == [2] * 6
    assert resumed("fsdp2", folder, hook=look)[0] == pytest.approx(expected, rel=1e-4)


def a_new_rank_accumulates_in_step_with_the_others(folder):
    with script(enabled=True):
        (loop := Loop("ddp", 0)).accelerator.step = 3
        loop.accelerator.save_state(folder)
        if dist.get_rank() == 1:
            (folder / "random_states_1.pkl").unlink()
        dist.barrier()
        loop.accelerator.step = 0
        loop.accelerator.load_state(folder)
        assert loop.accelerator.step == 3


def load_checkpoint_takes_another_stage_and_leaves_its_own_to_deepspeed(folder):
    def start(stage, seed):
        return start_engine(layers(seed), zero_config(stage), torch.optim.AdamW)

    with script(enabled=True) as said:
        train(engine := start(2, seed=0), None)
        engine.save_checkpoint(folder, "last", {"epoch": range(7)})
        expected = train(engine, None)
        for stage, tag in ((2, None), (3, None), (0, "last")):
            path, client_state = (engine := start(stage, seed=1)).load_checkpoint(folder, tag)
            assert path == f"{folder}/last/mp_rank_00_model_states.pt" and engine.global_steps == 2
            assert client_state["epoch"] == range(7) and "module" not in client_state
            torch.testing.assert_close(train(engine, None), expected)
        paraminit.save(engine, folder / "ours", optimizer=engine.optimizer)
        engine = start(1, seed=1)
        assert engine.load_checkpoint(folder, "ours") == (f"{folder}/ours", {})
        assert engine.global_steps == 4
        engine.save_checkpoint(folder / "killed", save_latest=False)
        assert engine.load_checkpoint(folder / "killed") == (None, None)
        engine = start(2, seed=1)
        if dist.get_rank() == 0:
            assert engine.load_checkpoint(folder, load_module_only=True)[0] == path
    pairs = () if dist.get_rank() else ((2, 3), (2, 0), (0, 1))
    moves = [line.partition(", from ")[2] for line in said.restored()]
    assert moves == [f"ZeRO-{a} on 2 ranks onto ZeRO-{b} on 2 ranks." for a, b in pairs]


CASES = [
    (load_state_goes_on, "ddp", ("zero3", "fsdp1")),
    (load_state_goes_on, "zero3", ("zero2", "ddp", "fsdp2-sharded")),
    (load_state_goes_on, "fsdp1-sharded", ("fsdp1-sharded", "zero0", "fsdp2")),
    (load_state_goes_on, "fsdp2", ("fsdp2", "ddp")),
    (a_folder_that_was_saved_over_is_left_to_stock, "fsdp2", "ddp"),
    (a_folder_that_was_saved_over_is_left_to_stock, "zero2", "zero0"),
    (keywords_leave_the_optimizer_out,),
    (strict_decides_on_a_missing_tensor,),
    (a_pre_hook_comes_first_and_may_take_the_model,),
    (a_new_rank_accumulates_in_step_with_the_others,),
    (load_checkpoint_takes_another_stage_and_leaves_its_own_to_deepspeed,),
]
BY_NAME = {"-".join([case[0].__name__, *case[1:2]]): case for case in CASES}


def cases(root):
    return {name: functools.partial(*case, root / name) for name, case in BY_NAME.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_cases(2, cases, tmp_path_factory.mktemp("accelerate"), run=on_gpus)


@pytest.mark.parametrize("name", BY_NAME)
def test_case(name, outcomes):
    assert outcomes[name] is None, outcomes[name]
