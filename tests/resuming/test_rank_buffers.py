"""A model that was written for `zero.Init`, from its start to a resume on another layout."""

import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import paraminit
from tests.converting.common import convert
from tests.engines.deepspeed_layouts import forget_groups
from tests.engines.deepspeed_starts import held_by
from tests.engines.test_zero_init_constructors import (
    Written,
    build,
    draws_on_rank_0,
    under_zero_init,
)
from tests.ranks import run_ranks
from tests.weights.common import assert_same
from tests.zero import start_engine, zero_config

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow


def write(model, rank):
    draws_on_rank_0(model, rank)
    model.register_buffer("own", torch.full((3,), float(rank)))


def start(stage, seed=0, model=None):
    forget_groups()
    if model is None:
        model = build(paraminit.InitContext(deepspeed=zero_config(stage)), write, seed)
    return start_engine(model, zero_config(stage), torch.optim.AdamW)


def train(engine):
    """The ranks take one batch. Their buffers, which training changes too, are in their losses."""
    losses = []
    for _ in range(2):
        seeded = torch.Generator().manual_seed(engine.global_steps)
        loss = engine(torch.rand(2, 6, generator=seeded)).square().mean()
        engine.backward(loss := loss + engine.module.own.sum())
        engine.step()
        engine.module.own += 0.5
        losses.append(loss.item())
    return losses


def on_four_ranks(root):
    rank, engine = dist.get_rank(), start(3)
    digest = paraminit.fingerprint(engine)
    stock = start(3, model=under_zero_init(write))
    assert paraminit.fingerprint(stock) == digest
    assert train(engine) == train(stock)
    assert_same(held_by(engine.module), held_by(stock.module))

    gathered = [stock._zero3_consolidated_16bit_state_dict()]
    dist.broadcast_object_list(gathered)
    (
        plain := Written(lambda model, _: model.register_buffer("own", torch.ones(3)))
    ).load_state_dict(gathered[0])
    assert (paraminit.fingerprint(engine) == paraminit.fingerprint(plain)) == (rank == 0)
    engine.save_checkpoint(root / "deepspeed")
    paraminit.save(engine, root / "own", optimizer=engine.optimizer)
    assert_same(load_file(root / "own/model.safetensors"), dict(gathered[0]))

    expected = train(stock)
    for stage, way in ((3, "deepspeed"), (3, "own"), (2, "deepspeed"), (0, "own"), (1, "enabled")):
        engine = start(stage, seed=1)
        if way == "enabled":
            with paraminit.enable():
                engine.load_checkpoint(root / "deepspeed")
        else:
            paraminit.load(engine, root / way, optimizer=engine.optimizer)
        assert engine.module.own.tolist() == [rank + 1.0] * 3, (stage, way)
        assert train(engine) == pytest.approx(expected, rel=1e-5), (stage, way)

    engine = start(3)
    del engine.module.own
    report = paraminit.load(engine, root / "deepspeed", optimizer=engine.optimizer, strict=False)
    assert report.unused == ("own",)

    engine = start(3)
    engine.module.own.zero_()
    paraminit.save(engine, root / "equal", optimizer=engine.optimizer)
    assert not list(root.glob("equal/*/buffers.pt"))
    return expected


def on_two_ranks(root, expected):
    for way in ("deepspeed", "own"):
        engine = start(3, seed=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            paraminit.load(engine, root / way, optimizer=engine.optimizer)
        is_told = any("4 ranks saved different values for own" in str(w.message) for w in caught)
        assert is_told or dist.get_rank()
        assert train(engine) == pytest.approx(expected, rel=1e-5)


def test_each_rank_keeps_its_buffers_or_is_told(tmp_path):
    of_rank_0 = run_ranks(4, on_four_ranks, tmp_path)[0]
    assert "such as own" in convert(tmp_path / "deepspeed", tmp_path / "out")
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "own")))
    run_ranks(2, on_two_ranks, tmp_path, of_rank_0)
    paraminit.save(torch.nn.Linear(2, 2), tmp_path / "own")
    assert not list(tmp_path.glob("own/*/buffers.pt"))
