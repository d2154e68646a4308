"""The oracle for loading: the same lines, run plainly."""

import contextlib
from unittest import mock

import torch
import transformers

from paraminit import is_lazy, materialize, shard, shard_fsdp1
from paraminit.weights.files import FileTensor
from tests.oracle import ENCODER, assert_same, lazily, plainly
from tests.zero import quick_deepspeed, zero_config


@contextlib.contextmanager
def counting_reads():
    """Yields a list that gets the stored bytes of each region that is read from a file."""
    sizes, read = [], FileTensor.read

    def counted(self, region, out):
        sizes.append(out.numel() * self.dtype.itemsize)
        read(self, region, out)

    with mock.patch.object(FileTensor, "read", counted):
        yield sizes


def assert_loads_lazily(load, reads=0):
    """Exact, with every parameter lazy, and at most `reads` bytes read in the block."""
    plain = plainly(load)
    state = torch.get_rng_state()
    with counting_reads() as sizes:
        model = lazily(load)
    assert sum(sizes) <= reads
    assert torch.equal(torch.get_rng_state(), state)
    assert [name for name, tensor in model.named_parameters() if not is_lazy(tensor)] == []
    report = materialize(model)
    assert_same(model, plain)
    assert [each.training for each in model.modules()] == [m.training for m in plain.modules()]
    return model, report


def slow_parameters(report):
    return [entry for entry in report.slow if entry.kind == "parameter"]


def mixtral():
    sizes = {"vocab_size": 101, "num_key_value_heads": 4, "num_local_experts": 4, **ENCODER}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes | {"intermediate_size": 48})
    )


@contextlib.contextmanager
def under_fsdp2(model):
    materialize(shard(model))
    yield model


@contextlib.contextmanager
def under_zero3(model):
    deepspeed = quick_deepspeed()
    materialize(model, deepspeed=zero_config(3))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        yield model


@contextlib.contextmanager
def under_fsdp1(model):
    wrapped = shard_fsdp1(model, use_orig_params=True)
    with wrapped.summon_full_params(wrapped, writeback=False):
        yield wrapped


# Each shards and fills a lazy model, and yields it with values that can be compared.
ENGINES = {"fsdp2": under_fsdp2, "zero3": under_zero3, "fsdp1": under_fsdp1}
