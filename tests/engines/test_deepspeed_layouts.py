"""Under each of DeepSpeed's layouts, the engine stands for the whole model that the user built."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import paraminit
from paraminit import engines, fingerprint
from tests.engines import deepspeed_layouts as kit
from tests.engines.deepspeed_layouts import LAYOUTS, WORLD_SIZE
from tests.ranks import run_cases

pytest.importorskip("deepspeed")

QUICK = [("autotp_replicated_kv", 3), ("folded", 2), ("moe", 1), ("pipeline", 1), ("mpu", 0)]
EVERY = [(name, stage) for name, layout in LAYOUTS.items() for stage in layout.stages]


def write_plainly(model, folder):
    if dist.get_rank() == 0:
        if isinstance(model, transformers.PreTrainedModel):
            model.save_pretrained(folder)
        else:
            folder.mkdir(parents=True)
            save_file(model.state_dict(), folder / "model.safetensors")
    dist.barrier()
    return folder


def assert_stands_for(engine, plain, folder):
    """By its fingerprint and its folder, through the engine and through its module."""
    expected = write_plainly(plain, folder / "plain")
    for number, model in enumerate((engine, engine.module)):
        if not engine.pipeline_parallelism:
            assert fingerprint(model) == fingerprint(plain)
        paraminit.save(model, ours := folder / str(number))
        assert {path.name for path in ours.iterdir()} == {path.name for path in expected.iterdir()}
        found, wanted = (load_file(each / "model.safetensors") for each in (ours, expected))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        for path in expected.glob("*.json"):
            assert json.loads((ours / path.name).read_text()) == json.loads(path.read_text())
    return expected


def live_values(engine):
    from deepspeed import zero

    with zero.GatheredParameters(list(engine.parameters())):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def step_beside(engine, plain):
    """One clipped step of SGD on the engine and on one process. Returns both norms."""
    replicas, norms = engine.data_parallel_group.size(), []
    for replica in range(replicas):
        (kit.loss_of(plain, kit.tokens_of(replica)) / replicas).backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
    torch.optim.SGD(plain.parameters(), lr=0.01).step()
    stock = engine._take_model_step  # a pipeline runs its whole step in one call

    def clip_and_step(*args, **kwargs):
        norms.append(paraminit.clip_grad_norm_(engine, 0.05))
        stock(*args, **kwargs)

    engine._take_model_step = clip_and_step
    kit.train_step(engine)
    del engine._take_model_step
    return norms[0], expected


def whole_cycle(name, stage, root):
    """DeepSpeed's own cut of a plain model is the oracle, in both directions."""
    layout, folder = LAYOUTS[name], Path(root, f"{name}-{stage}")
    engine, plain = layout.start(stage, optimizer=torch.optim.SGD), layout.plain()
    first = assert_stands_for(engine, plain, folder / "new")
    at_first = live_values(engine)

    torch.testing.assert_close(*step_beside(engine, plain), rtol=1e-4, atol=0)
    paraminit.save(engine, folder / "trained")
    paraminit.load(trained := layout.plain(seed=1), folder / "trained")
    torch.testing.assert_close(trained.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    assert_stands_for(engine, trained, folder / "again")
    assert fingerprint(trained) != fingerprint(layout.plain())
    if layout.own is None:
        cut_anew = layout.start(stage, model=copy.deepcopy(trained))
        torch.testing.assert_close(live_values(cut_anew), live_values(engine), rtol=0, atol=0)

    for model in (engine, engine.module):
        paraminit.load(model, folder / "trained")
        report = paraminit.load(model, first, strict=True)
        assert not {name for name, _ in model.named_parameters()} & set(report.initialized)
        torch.testing.assert_close(live_values(engine), at_first, rtol=0, atol=0)


def loads_master_weights(name, stage, root):
    """A step that changes nothing writes the master weights over the parameters."""
    layout, folder = LAYOUTS[name], Path(root, f"{name}-{stage}-bf16")
    engine, plain = layout.start(stage, "bf16", seed=1), layout.plain()
    paraminit.load(engine, write_plainly(plain, folder / "given"))
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    kit.train_step(engine)
    paraminit.save(engine, folder / "saved")
    found, wanted = (load_file(folder / each / "model.safetensors") for each in ("saved", "given"))
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key].to(found[key].dtype)) for key in wanted)


def cases_for(pairs, root):
    checks = whole_cycle, loads_master_weights
    return {
        f"{check.__name__}-{name}-{stage}": functools.partial(check, name, stage, root)
        for name, stage in pairs
        for check in checks
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_stage_of(name, tmp_path):
    pairs = [(name, stage) for stage in LAYOUTS[name].stages]
    outcomes = run_cases(WORLD_SIZE, cases_for, pairs, tmp_path)
    assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))
