"""Compare one architecture with its plain build or load: whole, and as one rank of three."""

import contextlib
import functools
import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from paraminit import InitContext, is_lazy, materialize, save, shard, verify
from paraminit.ranks.dtensor import is_dtensor
from tests.oracle import tensors_of


@contextlib.contextmanager
def playing(rank, world_size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (world_size,))
    finally:
        dist.destroy_process_group()


def seeded(build):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return build()


def check(build, rank, all_lazy=False):
    """Returns the report of the sharded build."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plain = tensors_of(seeded(build))
        except Exception as error:
            raise LookupError(f"does not build plainly ({error!r:.120})") from None
        outcome = verify(build)
        assert outcome.ok, outcome.difference
        model = seeded(InitContext(lazy=True)(build))
        early = [name for name, p in model.named_parameters() if p.numel() and not is_lazy(p)]
        assert not (all_lazy and early), f"{len(early)} parameters are not lazy: {early[:3]}"
        # FSDP2 refuses these, with or without us.
        refused = {p for p in model.parameters() if not (p.dim() and p.is_contiguous())}
        with playing(rank, 3) as mesh:
            report = materialize(shard(model, mesh=mesh, ignored_params=refused))
    gaps = {id(plain.get(entry.name)) for entry in outcome.report.tensors if entry.unwritten}
    for name, tensor in tensors_of(model).items():
        expected = plain[name]
        # `verify` has compared what is defined of those. FSDP2 reshapes shards of no elements.
        if id(expected) not in gaps and expected.numel():
            if is_dtensor(tensor):
                dim = tensor.placements[0].dim
                rows = -(-expected.shape[dim] // 3)
                own = (*[slice(None)] * dim, slice(rank * rows, (rank + 1) * rows))
                tensor, expected = tensor.to_local(), expected[own]
            torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True, msg=name)
    return report


def no_config():
    return mock.patch.object(transformers.PretrainedConfig, "save_pretrained")


def saved(model, folder):
    """Save it, and return the call that loads it."""
    options = {}
    if isinstance(model, transformers.PreTrainedModel):
        # Many a shrunk config builds a model, but fails the checks on its way to or from a file.
        options = {"config": model.config, "ignore_mismatched_sizes": True}
    with no_config():
        model.save_pretrained(folder)
    return functools.partial(type(model).from_pretrained, folder, **options)


def check_pretrained(build, rank):
    """Check `save`, and `from_pretrained` as if it were the architecture's constructor."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            load = saved(seeded(build), folder)
        except Exception as error:
            raise LookupError(f"does not save plainly ({error!r:.120})") from None
        check_save(build, folder)
        return check(load, rank, all_lazy=True)


def check_save(build, expected):
    """`save` of the lazy model gives the keys and bits of `save_pretrained`."""
    model = seeded(InitContext(lazy=True)(build))
    lazy = [is_lazy(parameter) for parameter in model.parameters()]
    with tempfile.TemporaryDirectory() as folder, no_config():
        save(model, folder, max_shard_size="50GB")
        ours, theirs = (
            {
                key: t
                for file in Path(home).glob("*.safetensors")
                for key, t in load_file(file).items()
            }
            for home in (folder, expected)
        )
        assert [is_lazy(parameter) for parameter in model.parameters()] == lazy, "save filled it"
        assert ours.keys() == theirs.keys(), f"save's keys differ: {ours.keys() ^ theirs.keys()}"
        differing = [key for key in ours if not torch.equal(ours[key], theirs[key])]
        # Where nothing wrote, we have zeros and the plain build has whatever was in memory.
        has_gaps = differing and any(entry.unwritten for entry in materialize(model).tensors)
        for key in ours:
            assert (ours[key].dtype, ours[key].shape) == (theirs[key].dtype, theirs[key].shape), key
        for key in differing:
            plain = theirs[key].masked_fill(ours[key] == 0, 0) if has_gaps else theirs[key]
            message = f"save gives other values of {key}"
            torch.testing.assert_close(
                ours[key], plain, rtol=0, atol=0, equal_nan=True, msg=message
            )
