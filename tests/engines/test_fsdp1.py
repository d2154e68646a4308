import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import paraminit
from paraminit import rng
from tests.engines import jobs
from tests.engines.batched import on_ranks


def assert_holds(wrapper, expected):
    """By FSDP1's own account, and by the fingerprint."""
    assert paraminit.fingerprint(wrapper) == paraminit.fingerprint(expected)
    torch.testing.assert_close(wrapper.state_dict(), expected.state_dict(), rtol=0, atol=0)


@on_ranks(3)
def test_every_strategy_holds_the_plain_model_whatever_the_other_seeds():
    expected = jobs.plain()
    for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
        for use_orig_params in (False, True):
            wrapper = paraminit.shard_fsdp1(
                jobs.lazy(seed=dist.get_rank()),
                sharding_strategy=ShardingStrategy[strategy],
                use_orig_params=use_orig_params,
            )
            assert len(FSDP.fsdp_modules(wrapper)) == 3
            assert_holds(wrapper, expected)


@on_ranks(3)
def test_hybrid_sharding_over_a_mesh():
    mesh = jobs.mesh_of(replicate=1, shard=3)
    wrapper = paraminit.shard_fsdp1(
        jobs.lazy(), device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD
    )
    assert paraminit.fingerprint(wrapper) == paraminit.fingerprint(jobs.plain())


@on_ranks(3)
def test_mixed_precision_trains_as_stock_fsdp1_does():
    options = {"mixed_precision": MixedPrecision(torch.bfloat16), "use_orig_params": True}
    ours = paraminit.shard_fsdp1(jobs.lazy(), **options)
    model = jobs.plain()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    stock = FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    assert torch.equal(jobs.train(ours), jobs.train(stock))
    ours(jobs.batches()[0])  # which leaves the root gathered
    assert paraminit.fingerprint(ours) == paraminit.fingerprint(stock)


@on_ranks(3)
def test_ignored_frozen_and_real_parameters_and_attributes():
    def finish(model):
        model[2].bias.requires_grad_(False)
        model[2].weight.no_decay = True
        return model.append(nn.Linear(3, 2))

    model = finish(jobs.lazy(jobs.mlp, seed=dist.get_rank()))
    wrapper = paraminit.shard_fsdp1(model, ignored_modules=iter([model[0]]), use_orig_params=True)
    assert model[0].weight.shape == (7, 5)
    assert model[2].weight.no_decay and not model[2].bias.requires_grad
    assert_holds(wrapper, finish(jobs.plain(jobs.mlp)))


@on_ranks(3)
def test_blocks_that_share_a_parameter_stay_with_the_root():
    def build():
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)])
        model[1].weight = model[0].weight
        return model

    with pytest.warns(UserWarning, match=r"2 blocks share parameters \(0.weight\)"):
        wrapper = paraminit.shard_fsdp1(jobs.lazy(build), blocks=nn.Linear)
    assert [isinstance(layer, FSDP) for layer in wrapper.module] == [False, False, True]
    assert_holds(wrapper, jobs.plain(build))


@on_ranks(3)
def test_modules_kept_in_float32_are_units_of_their_own():
    wrapper = paraminit.shard_fsdp1(jobs.lazy(jobs.mlp, dtype=torch.bfloat16, keep_fp32="1"))
    expected = jobs.plain(jobs.mlp, dtype=torch.bfloat16)
    expected[1].float()
    assert_holds(wrapper, expected)


@on_ranks(3)
def test_a_failure_on_one_rank_leaves_every_model_unwrapped_and_lazy():
    model = jobs.lazy()
    before = dict(model.named_parameters())
    with jobs.failing_on(1), pytest.raises(RuntimeError, match="out of memory"):
        paraminit.shard_fsdp1(model)
    assert not FSDP.fsdp_modules(model)
    assert [*map(id, model.parameters())] == [*map(id, before.values())]
    assert_holds(paraminit.shard_fsdp1(model, threads=2, strict=True), jobs.plain())


@on_ranks(3)
def test_the_peak_is_the_shard_and_one_block():
    rng.kernel_status()
    block = 3072 * 3072 * 4
    model = jobs.lazy(lambda: nn.Sequential(*[nn.Linear(3072, 3072) for _ in range(6)]))
    with jobs.peak_memory() as peak:
        paraminit.shard_fsdp1(model, blocks=nn.Linear)
    assert 2 * block < peak() + (8 << 20) and peak() < 2 * block + block + (8 << 20)


def test_what_cannot_work_is_refused_before_anything_starts():
    stored = jobs.lazy(jobs.mlp).requires_grad_(False)
    paraminit.apply_layerwise_upcasting(stored, torch.float8_e4m3fn, torch.bfloat16)
    with pytest.raises(ValueError, match="stores its weights as bytes"):
        paraminit.shard_fsdp1(stored)
    with pytest.raises(TypeError, match="no option 'mesh'"):
        paraminit.shard_fsdp1(jobs.lazy(jobs.mlp), mesh=None)
    with pytest.raises(ValueError, match="Pass one of them"):
        paraminit.shard_fsdp1(jobs.lazy(jobs.mlp), blocks="0", auto_wrap_policy=bool)
    assert not dist.is_initialized()
