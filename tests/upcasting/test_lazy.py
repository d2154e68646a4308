"""From the constructor or a checkpoint straight to storage."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import paraminit
from paraminit import HookRegistry, InitContext, apply_layerwise_upcasting, materialize
from paraminit.base.source import Source
from paraminit.upcasting import sources
from tests.ranks import run_ranks
from tests.upcasting.common import E4M3, assert_same_state, batch, conv1d, net, stored
from tests.upcasting.engines import (
    engine_for,
    gathered_state,
    losses,
    shard,
    train,
    whole,
    zero3_config,
)

VARIANTS = [(E4M3, "channel"), (E4M3, None), (torch.float16, "channel"), (torch.bfloat16, None)]


def lazy(seed=0, storage=E4M3, compute=torch.float32, **options):
    with InitContext(lazy=True):
        model = net(seed)
    apply_layerwise_upcasting(model, storage, compute, **options)
    assert all(map(paraminit.is_lazy, model.parameters()))
    return model


class Counted(Source):
    """A source that notes the size of each read."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.reads = values, values.shape, values.dtype, []

    def read(self, region, out):
        self.reads.append(out.numel())
        out.copy_(self.values[region])


LAYERS = [
    lambda: nn.Linear(5, 7, bias=False),
    lambda: conv1d(5, 7),
    lambda: nn.Conv1d(3, 4, 2),
    lambda: nn.ConvTranspose1d(6, 4, 2, groups=2),
    lambda: nn.LayerNorm(9),
]


@settings(max_examples=100)
@given(st.sampled_from(LAYERS), st.sampled_from(VARIANTS), st.integers(1, 40), st.data())
def test_any_region_in_any_order_equals_the_whole_cast(build, variant, step, data):
    torch.manual_seed(step)
    layer = build().requires_grad_(False)
    values = layer.weight.normal_(0, 4).exp_()
    paraminit.apply_layerwise_upcasting_hook(layer, variant[0], torch.float32, scaling=variant[1])
    encoded = layer._paraminit_stored["weight"].encode(Counted(values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "READ_STEP", step)
        for name in data.draw(st.lists(st.sampled_from(sorted(encoded)), min_size=1, max_size=4)):
            source, expected = encoded[name], getattr(layer, name)
            assert source.shape == expected.shape
            ends = [sorted(data.draw(st.integers(0, n)) for _ in "ab") for n in source.shape]
            region = tuple(slice(*pair) for pair in ends)
            out = torch.empty_like(expected[region])
            source.read(region, out)
            assert torch.equal(out, expected[region])


@pytest.mark.parametrize("order", [1, -1])
def test_a_shard_of_whole_channels_reads_only_its_own_rows_in_steps(monkeypatch, order):
    monkeypatch.setattr(sources, "READ_STEP", 64)
    layer = nn.Linear(16, 100).requires_grad_(False)
    source = Counted(layer.weight)
    apply_layerwise_upcasting(layer, E4M3, torch.float32)
    for part in list(layer._paraminit_stored["weight"].encode(source).values())[::order]:
        region = (slice(20, 30), slice(0, 16))[: len(part.shape)]
        part.read(region, torch.empty(10, *part.shape[1:], dtype=part.dtype))
    assert max(source.reads) == 64
    assert sum(source.reads) <= 2 * 160


def _constructed():
    for storage, scaling in VARIANTS:
        expected = net()
        apply_layerwise_upcasting(expected, storage, torch.float32, scaling=scaling)
        model = shard(lazy(0, storage, scaling=scaling))
        assert all(map(paraminit.is_lazy, model.state_dict().values()))
        materialize(model)
        assert_same_state(whole(dict(model.named_parameters())), dict(expected.named_parameters()))
    torch.testing.assert_close(whole(train(model).state_dict()), train(expected).state_dict())


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_the_bytes_are_those_of_a_plain_build_at_every_world_size(world_size):
    run_ranks(world_size, _constructed)


def _from_checkpoint(path):
    for storage, scaling in VARIANTS:
        expected, compute = net(1), torch.bfloat16 if storage == E4M3 else torch.float32
        apply_layerwise_upcasting(expected, storage, compute, scaling=scaling)
        model = shard(lazy(0, storage, compute, scaling=scaling))
        materialize(model, weights=path)
        assert_same_state(whole(dict(model.named_parameters())), dict(expected.named_parameters()))


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_checkpoint_goes_straight_to_storage(tmp_path, world_size):
    safetensors = pytest.importorskip("safetensors.torch")
    state = net(1).state_dict()
    del state["head.weight"]  # Files leave out tied keys.
    safetensors.save_file(state, tmp_path / "model.safetensors")
    run_ranks(world_size, _from_checkpoint, tmp_path / "model.safetensors")


def _zero3():
    for storage in (E4M3, torch.float16):
        model = lazy(0, storage)
        materialize(model, deepspeed=zero3_config(torch.float32))
        assert model.embed.weight_codes.ds_tensor.nbytes == math.ceil(77 * storage.itemsize / 2)
        expected = stored(0, storage)
        assert_same_state(gathered_state(model), expected.state_dict())
        assert torch.equal(*(losses(engine_for(m, torch.float32)) for m in (model, expected)))


def test_zero3_partitions_that_cut_through_channels_get_the_same_bytes():
    run_ranks(2, _zero3)


def _refusals():
    with pytest.raises(ValueError, match="FSDP1"):
        paraminit.shard_fsdp1(lazy())
    with InitContext(lazy=True):
        model = nn.Linear(4, 4).requires_grad_(False)
    parallelize_module(model, init_device_mesh("cpu", (1,)), RowwiseParallel())
    with pytest.raises(ValueError, match="before sharding it, or after"):
        apply_layerwise_upcasting(model, E4M3, torch.float32)


def test_fsdp1_and_weights_that_are_already_lazy_shards_are_refused():
    run_ranks(1, _refusals)


def test_a_model_built_in_bfloat16_is_rounded_to_that_first():
    with InitContext(lazy=True, dtype=torch.bfloat16):
        model = net()
    expected = net().bfloat16()
    for each in (model, expected):
        apply_layerwise_upcasting(each, E4M3, torch.bfloat16)
    materialize(model)
    assert_same_state(model.state_dict(), expected.state_dict())


def test_the_cast_may_be_applied_inside_the_block():
    with InitContext():
        model = stored()
    assert_same_state(model.state_dict(), stored().state_dict())


def test_a_lazy_model_can_be_copied_loaded_and_restored_before_it_has_values():
    model = lazy()
    loaded, restored = copy.deepcopy(model), copy.deepcopy(model)
    loaded.load_state_dict(net(1).state_dict())
    HookRegistry(restored).remove("layerwise_upcasting", recurse=True)
    assert model.embed.weight.dtype == model.state_dict()["embed.weight"].dtype == torch.float32
    with pytest.raises(paraminit.NotMaterializedError):
        model(batch())
    for each, seed in [(model, 0), (loaded, 1), (restored, 0)]:
        assert all(map(paraminit.is_lazy, each.parameters()))
        materialize(each)
        assert_same_state(each.state_dict(), stored(seed).state_dict())
        assert {type(p) for p in each.parameters()} == {paraminit.ManagedParameter}
