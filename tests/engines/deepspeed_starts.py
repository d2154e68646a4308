"""Start a job of deepspeed_layouts.py in each of paraminit's ways, and beside the stock job."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import paraminit
from paraminit.fill.transaction import Filler
from paraminit.tape.tensor.cell import Cell
from tests.engines.deepspeed_layouts import LAYOUTS, forget_groups, train_step

WAYS = ("block", "prepare", "enable")
# AutoTP cuts MPT's heads but not its ALiBi table, so only the start can be compared.
_STOCK_CANNOT_RUN = {"autotp_fused_qkv"}


class Outcome(NamedTuple):
    started: dict[str, torch.Tensor]
    stream: torch.Tensor
    losses: list[float]
    trained: dict[str, torch.Tensor]


@contextlib.contextmanager
def counting_fills():
    """Gives a list with the number of elements of each tensor or partition that is computed."""
    counts, compute, cut = [], Cell.compute, Filler.cut

    def counted_compute(cell, *args, **kwargs):
        counts.append(cell.node.numel)
        return compute(cell, *args, **kwargs)

    def counted_cut(filler, target, start, out, **kwargs):
        counts.append(out.numel())
        return cut(filler, target, start, out, **kwargs)

    with (
        mock.patch.object(Cell, "compute", counted_compute),
        mock.patch.object(Filler, "cut", counted_cut),
    ):
        yield counts


def held_by(model):
    """A copy of what this rank holds of each tensor, without the padding of a partition."""
    held = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (partition := getattr(tensor, "ds_tensor", None)) is not None:
            start = partition.numel() * tensor.ds_process_group.rank()
            tensor = partition[: max(tensor.ds_numel - start, 0)]
        held[name] = tensor.detach().to("cpu", copy=True)
    return held


def outcome_of(engine, steps=2):
    started, stream = held_by(engine.module), torch.get_rng_state()
    losses = [float(train_step(engine)) for _ in range(steps)]
    return Outcome(started, stream, losses, held_by(engine.module))


def assert_same(found, expected):
    torch.testing.assert_close(found._asdict(), expected._asdict(), rtol=0, atol=0)


def assert_only_the_share(counts, outcome):
    share = sum(tensor.numel() for tensor in outcome.started.values())
    assert 0 < sum(counts) <= 1.05 * share, (sum(counts), share)


def builder(layout, seed, folder=None):
    """A function that builds this rank's model: from scratch, or from files in `folder`."""
    scratch = functools.partial(layout.own or layout.plain, seed=seed)
    if folder is None:
        return scratch
    saved = (layout.own or layout.plain)(seed=7)
    if layout.own is None:
        saved.save_pretrained(folder)
    else:
        torch.save(saved.state_dict(), file := Path(f"{folder}-{dist.get_rank()}.pt"))
    dist.barrier()

    def load():
        if layout.own is None:
            torch.manual_seed(seed)
            return transformers.AutoModelForCausalLM.from_pretrained(folder)
        model = scratch()
        model.load_state_dict(torch.load(file))
        return model

    return load


@contextlib.contextmanager
def built_by(way, build, config):
    """Gives the model. The engine is to start inside the block."""
    if way == "block":
        yield paraminit.InitContext(deepspeed=config)(build)()
    elif way == "prepare":
        model = paraminit.InitContext(lazy=True)(build)()
        yield paraminit.prepare(model, {"sharding": {"deepspeed": config}})
    else:
        with paraminit.enable():
            yield build() if way == "enable" else paraminit.InitContext(lazy=True)(build)()


def check_start(name, stage, ways=WAYS, *, folder=None, precision=None, seeds_differ=False):
    layout = LAYOUTS[name]
    forget_groups()
    build = builder(layout, dist.get_rank() if seeds_differ else 0, folder)
    steps = 0 if name in _STOCK_CANNOT_RUN else 2
    expected = outcome_of(layout.start(stage, precision, model=build()), steps)
    for way in ways:
        forget_groups()
        # `enable()` defers only the models of transformers and diffusers by itself.
        way = "enable with a block" if way == "enable" and layout.own else way
        config = layout.config(stage, precision)
        with counting_fills() as counts, built_by(way, build, config) as model:
            engine = layout.start(stage, precision, model=model)
        assert not paraminit.is_lazy(model), way
        assert_same(outcome_of(engine, steps), expected)
        assert_only_the_share(counts, expected)
