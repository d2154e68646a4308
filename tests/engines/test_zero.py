"""Real DeepSpeed, on its CPU accelerator."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paraminit
from paraminit import rng
from tests.engines import jobs
from tests.engines.batched import on_ranks
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, start_engine, zero_config

SMALL = {"stage3_param_persistence_threshold": 40}


def built(config, build=jobs.llama, seed=0, **options):
    quick_deepspeed()
    torch.manual_seed(seed)
    with paraminit.InitContext(deepspeed=config, **options):
        return build()


def assert_holds(model, expected):
    """By DeepSpeed's own account, and by the fingerprint."""
    assert paraminit.fingerprint(model) == paraminit.fingerprint(expected)
    with quick_deepspeed().zero.GatheredParameters(list(model.parameters())):
        jobs.assert_same_values(model, expected)


def assert_trains_as_stock(config, prepare=lambda model: model, build=jobs.llama):
    """Stock DeepSpeed partitions a whole model in `initialize`."""
    quick_deepspeed()
    model = prepare(jobs.lazy(build))
    paraminit.materialize(model, deepspeed=config)
    results = []
    for each in (model, prepare(jobs.plain(build))):
        engine = start_engine(each, config)
        losses = jobs.train(engine, dist.get_rank(), dist.get_world_size())
        results.append((losses.tolist(), paraminit.fingerprint(engine)))
    assert results[0] == results[1]
    return model


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        yield Path(folders[0])
        dist.barrier()


def oddities():
    model = jobs.mlp()
    model.scalar, model.nothing = nn.Parameter(torch.randn(())), nn.Parameter(torch.ones(0, 3))
    model.turned = nn.Parameter(torch.randn(3, 5).t(), requires_grad=False)
    model.counts = nn.Parameter(torch.arange(5, dtype=torch.uint8), requires_grad=False)
    model.turned.no_decay = True
    return model


@on_ranks(2)
def test_stage_3_gets_padded_partitions_with_no_broadcast():
    quick_deepspeed()
    model = jobs.lazy(oddities)
    before = list(model.parameters())
    with mock.patch.object(dist, "broadcast", side_effect=AssertionError):
        report = paraminit.materialize(model, deepspeed=zero_config(3))
    assert [*map(id, model.parameters())] == [*map(id, before)]
    assert model.turned.no_decay and not model.turned.requires_grad
    expected = jobs.plain(oddities)
    for parameter, whole in zip(model.parameters(), expected.parameters(), strict=True):
        padded = nn.functional.pad(whole.detach().flatten(), (0, whole.numel() % 2))
        assert torch.equal(parameter.ds_tensor, padded.view(2, len(padded) // 2)[dist.get_rank()])
        assert parameter.numel() == 0 and parameter.ds_shape == whole.shape
    assert report["0.weight"].bytes == (18 - dist.get_rank()) * 4
    assert paraminit.fingerprint(model) == paraminit.fingerprint(expected)
    assert paraminit.materialize(model, deepspeed=zero_config(3)).slow == ()


@on_ranks(2)
def test_every_stage_takes_the_configs_precision_and_stage_3_the_first_ranks_seed():
    for stage, key, dtype in ((0, "fp16", torch.float16), (3, "bf16", torch.bfloat16)):
        config, rank = zero_config(stage, key), dist.get_rank()
        seed = 0 if stage == 3 else rank  # below stage 3, the engine's broadcast decides
        expected = jobs.plain(seed=seed, dtype=dtype)
        assert_holds(built(config, seed=rank), expected)
        for model, given in (
            (jobs.lazy(seed=rank), config),
            (jobs.lazy(seed=rank, deepspeed=config), None),
            (jobs.plain(seed=seed), config),
        ):
            paraminit.materialize(model, deepspeed=given)
            assert_holds(model, expected)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert (model.lm_head.weight.numel() == 0) == (stage == 3)


@on_ranks(2)
def test_dtype_settles_an_auto_precision_and_the_rest_is_left_to_the_trainer():
    config = zero_config(3, reduce_bucket_size="auto", stage3_prefetch_bucket_size="auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "train_batch_size": "auto"}
    text, expected = json.dumps(config), jobs.plain(jobs.mlp, dtype=torch.bfloat16)
    assert_holds(built(config, jobs.mlp, dtype=torch.bfloat16), expected)
    model = jobs.lazy(jobs.mlp, dtype=torch.bfloat16)
    paraminit.materialize(model, deepspeed=config)
    assert_holds(model, expected)
    assert json.dumps(config) == text
    with pytest.raises(ValueError, match=r'bf16\.enabled is "auto"'):
        paraminit.materialize(jobs.lazy(jobs.mlp), deepspeed=config)
    with pytest.raises(ValueError, match=r"contradicts .*fp16\.enabled is true"):
        paraminit.materialize(jobs.lazy(dtype=torch.bfloat16), deepspeed=zero_config(3, "fp16"))


@on_ranks(2)
def test_parameters_kept_in_float32_are_never_rounded():
    expected = jobs.plain(jobs.mlp, dtype=torch.bfloat16)
    expected[2] = jobs.plain(jobs.mlp)[2]
    config = zero_config(3, "bf16")
    assert_holds(built(config, jobs.mlp, keep_fp32="2"), expected)
    listed = config | {"data_types": {"keep_in_fp32_modules": ["2."]}}
    assert_holds(built(listed, jobs.mlp), expected)
    with pytest.raises(ValueError, match=r"keep_fp32 covers 2\.weight"):
        built(zero_config(2, "bf16"), jobs.mlp, keep_fp32="2")


@on_ranks(2)
def test_bf16_with_frozen_and_persistent_parameters_trains_as_stock():
    def freeze(model):
        model.model.layers[0].mlp.requires_grad_(False)
        return model

    model = assert_trains_as_stock(zero_config(3, "bf16", **SMALL), freeze)
    assert all(p.ds_persist == (p.ds_numel <= 40) for p in model.parameters())


@on_ranks(2)
def test_parameters_offloaded_to_the_host_train_as_stock():
    assert_trains_as_stock(zero_config(3, offload_param={"device": "cpu"}, **SMALL))


@on_ranks(2)
def test_float8_storage_passes_through_uncast():
    def store(model):
        model.model.layers.requires_grad_(False)
        paraminit.apply_layerwise_upcasting(model.model.layers, torch.float8_e4m3fn, torch.bfloat16)
        return model

    quick_deepspeed()
    model = store(jobs.lazy(dtype=torch.bfloat16))
    paraminit.materialize(model, deepspeed=zero_config(3, "bf16"))
    expected = store(jobs.plain(dtype=torch.bfloat16))
    assert model.model.layers[0].mlp.up_proj.weight_codes.ds_tensor.dtype == torch.uint8
    assert paraminit.fingerprint(model) == paraminit.fingerprint(expected)
    sharded = paraminit.shard(store(jobs.lazy(dtype=torch.bfloat16)))
    paraminit.materialize(sharded)
    assert paraminit.fingerprint(sharded) == paraminit.fingerprint(expected)


@on_ranks(2)
def test_the_engine_saves_and_loads_and_zero_to_fp32_reads_it():
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    def build():
        model = jobs.llama()
        model.model.norm.requires_grad_(False)
        return model

    config = zero_config(3, **SMALL)
    engine = start_engine(built(config, build, seed=1), config)
    with shared_folder() as folder:
        start_engine(built(config, build), config).save_checkpoint(folder)
        dist.barrier()
        whole = dict(get_fp32_state_dict_from_zero_checkpoint(folder))
        engine.load_checkpoint(folder)
    torch.testing.assert_close(whole, dict(jobs.plain().state_dict()), rtol=0, atol=0)
    assert paraminit.fingerprint(engine) == paraminit.fingerprint(jobs.plain())


@on_ranks(2)
def test_gathered_parameters_can_be_changed():
    model, expected = built(zero_config(3), jobs.mlp), jobs.plain(jobs.mlp)
    with quick_deepspeed().zero.GatheredParameters(model[0].weight, modifier_rank=0):
        model[0].weight.data[-1] = expected[0].weight.data[-1] = 3
    assert_holds(model, expected)


@on_ranks(2)
def test_a_failure_on_one_rank_partitions_nothing():
    quick_deepspeed()
    model = jobs.lazy(jobs.mlp)
    with jobs.failing_on(1), pytest.raises(RuntimeError, match="out of memory"):
        paraminit.materialize(model, deepspeed=zero_config(3))
    assert not any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    paraminit.materialize(model)
    jobs.assert_same_values(model, jobs.plain(jobs.mlp))


@on_ranks(2)
def test_no_rank_holds_a_whole_parameter():
    built(zero_config(3), jobs.mlp), rng.kernel_status()
    with jobs.peak_memory() as peak:
        built(zero_config(3, "bf16"), lambda: nn.Embedding(1 << 16, 1024))  # 256 MiB in float32
    assert peak() < (64 + 24) << 20


@on_ranks(2)
def test_moved_internals_are_an_error_that_names_the_version():
    deepspeed = quick_deepspeed()
    init = deepspeed.zero.Init
    moved = mock.patch.dict(vars(deepspeed.runtime.keep_in_fp32), clear=True)
    hollow = mock.patch.object(init, "_convert_to_deepspeed_param", lambda *_: None)
    for patch, name in ((moved, "keep_in_fp32_pattern"), (hollow, "ds_id")):
        with patch, pytest.raises(RuntimeError, match=f"{deepspeed.__version__} has no .*{name}"):
            built(zero_config(3), jobs.mlp)


@on_ranks(4)
def test_hpz_trains_as_one_process():
    config = zero_config(3, zero_hpz_partition_size=2, **SMALL)
    built(config, jobs.mlp)  # DeepSpeed makes its group once only
    model, expected = built(config), jobs.plain()
    for each in (model, expected):
        each.model.layers[0].mlp.up_proj.requires_grad_(False)
    losses = jobs.train_on_all_ranks(start_engine(model, config))
    torch.testing.assert_close(losses, jobs.train(expected), rtol=1e-6, atol=0)
    assert model.lm_head.weight.ds_zero_param_process_group.size() == 2


def in_a_plain_process():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    stock_linear = nn.functional.linear
    model = built(zero_config(3), jobs.mlp)
    assert nn.functional.linear is not stock_linear  # ZeRO-3's, which saves no gathered weight
    assert_holds(model, jobs.plain(jobs.mlp))


def test_a_plain_process_is_a_world_of_one():
    run_ranks(1, in_a_plain_process, backend=None)


def on_nvme(folder):
    def build():
        return nn.Sequential(nn.Linear(1025, 1025), nn.Linear(1025, 1025))

    offload = {"device": "nvme", "nvme_path": str(folder), "buffer_size": 1 << 21}
    config = zero_config(3, offload_param=offload, sub_group_size=1 << 19, **SMALL)
    model, expected = built(config, build), jobs.plain(build)
    assert len([*folder.glob(f"**/rank{dist.get_rank()}/*.swp")]) == 2
    assert_holds(model, expected)
    engine, optimizer = start_engine(model, config), torch.optim.SGD(expected.parameters(), 0.1)
    for inputs in torch.randn(3, 2, 1025):
        loss, expected_loss = engine(inputs).square().mean(), expected(inputs).square().mean()
        torch.testing.assert_close(loss, expected_loss)
        engine.backward(loss), engine.step()
        expected_loss.backward(), optimizer.step(), optimizer.zero_grad()


@pytest.mark.slow  # DeepSpeed compiles its I/O library first.
def test_offload_to_nvme(tmp_path):
    if not quick_deepspeed().ops.op_builder.AsyncIOBuilder().is_compatible():
        pytest.skip("needs libaio")
    run_ranks(2, on_nvme, tmp_path, timeout=900)
