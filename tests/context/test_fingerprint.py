import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import paraminit
from paraminit import fingerprint
from paraminit.ranks.checksum import MODULUS, Placed, checksum
from paraminit.rng import native
from tests.engines import jobs
from tests.engines.batched import on_ranks

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex128]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_counts(dtype):
    digests = set()
    for bit in range(2 * 8 * dtype.itemsize):
        raw = torch.zeros(2 * dtype.itemsize, dtype=torch.uint8)
        raw[bit // 8] = 1 << bit % 8
        digests.add(fingerprint(holding(x=raw.view(dtype))))
    assert len(digests) == 2 * 8 * dtype.itemsize


def test_every_order_of_the_same_values_has_its_own_digest():
    orders = map(torch.tensor, itertools.permutations([0.0, 1.0, -1.0, 2.0, 0.5]))
    assert len({fingerprint(holding(a=order[:3], b=order[3:])) for order in orders}) == 120


def test_names_shapes_and_dtypes_count_and_strides_do_not():
    x = torch.arange(6, dtype=torch.int32).view(2, 3)
    others = [holding(y=x), holding(x=x.view(3, 2)), holding(x=x.view(torch.float32)), holding()]
    assert len({fingerprint(holding(x=x)), *map(fingerprint, others)}) == 5
    assert fingerprint(holding(x=x.t().contiguous().t())) == fingerprint(holding(x=x))


@given(st.lists(st.integers(0, 70), min_size=1, max_size=3), st.data())
def test_the_sums_of_any_parts_add_up(shape, data):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    whole, dim = Placed.whole(tensor), data.draw(st.integers(0, len(shape) - 1))
    at = data.draw(st.integers(0, shape[dim]))
    boxes = [(*[slice(None)] * dim, part) for part in (slice(0, at), slice(at, shape[dim]))]
    parts = [checksum(Placed(tensor[box], whole.places.box(box)), 7) for box in boxes]
    assert sum(parts) % MODULUS == checksum(whole, 7) == checksum(Placed.whole(tensor.flatten()), 7)


def test_a_digest_can_be_kept_and_compared_later():
    assert fingerprint(holding(x=torch.arange(4.0))) == "09657b56e0be4c36"


def test_wrappers_leave_no_trace():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = jobs.plain(jobs.mlp)
    expected = fingerprint(model)
    model[0] = checkpoint_wrapper(model[0])
    assert fingerprint(torch.compile(model, backend="eager")) == expected


def test_a_lazy_model_has_none():
    with pytest.raises(paraminit.NotMaterializedError, match=r"0\.weight"):
        fingerprint(jobs.lazy(jobs.mlp))


@on_ranks(2)
def test_a_change_in_one_shard_shows_on_every_rank():
    model, expected = paraminit.shard(jobs.plain(jobs.mlp)), jobs.plain(jobs.mlp)
    if dist.get_rank() == 1:
        model[0].weight.to_local().data[0, 2] = 5
    assert fingerprint(model) != fingerprint(expected)
    expected[0].weight.data[4, 2] = 5
    assert fingerprint(model) == fingerprint(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (3, 5, 2), (1100, 1001)])
def test_the_native_kernel_gives_the_sum_that_torch_does(dtype, shape, monkeypatch):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    raw = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model = holding(x=raw.view(dtype), turned=raw.view(dtype).transpose(0, -1))
    if native.kernel().library is None:
        pytest.skip(native.kernel().reason)
    digest, without = fingerprint(model), native.kernel()._replace(library=None)
    monkeypatch.setattr(native, "kernel", lambda: without)
    assert fingerprint(model) == digest


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_has_the_fingerprint_of_its_original():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    assert fingerprint(torch.jit.script(model)) == fingerprint(model)
