"""Stored weights on real ranks, against one process."""

import copy
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from paraminit import HookRegistry, InitContext, apply_layerwise_upcasting
from paraminit.ranks.dtensor import local
from tests.ranks import run_ranks
from tests.upcasting.common import (
    E4M3,
    assert_same_state,
    batch,
    cast_with_twin,
    gradients,
    net,
    saved_bytes,
    stored,
)
from tests.upcasting.engines import (
    engine_for,
    gathered_state,
    losses,
    shard,
    train,
    whole,
)


def _fsdp2_and_ddp():
    for storage in (E4M3, torch.float16):
        expected = train(stored(storage=storage)).state_dict()
        model = train(shard(stored(storage=storage)))
        assert_same_state(whole(model.state_dict()), expected)
        assert model.blocks[0].up.weight.dtype == torch.float32
        assert torch.equal(model.blocks[0].up.weight.full_tensor(), expected["blocks.0.up.weight"])
        ddp = train(nn.parallel.DistributedDataParallel(stored(dist.get_rank(), storage)))
        assert_same_state(ddp.module.state_dict(), expected)

    model = stored()
    for block in model.blocks:
        block.forward = lambda x, run=block.forward: checkpoint(run, x, use_reentrant=False)
    assert_same_state(whole(train(shard(model)).state_dict()), train(stored()).state_dict())

    with pytest.raises(ValueError, match="Remove it before fully_shard"):
        HookRegistry(model).remove("layerwise_upcasting", recurse=True)
    with pytest.raises(ValueError, match="Apply it before fully_shard"):
        apply_layerwise_upcasting(shard(net()), E4M3, torch.float32)


def test_fsdp2_and_ddp_train_as_one_process_does():
    run_ranks(2, _fsdp2_and_ddp)


def _mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for compute in (torch.bfloat16, torch.float32):
        model, twin = stored(compute=compute), net()
        twin.load_state_dict(model.state_dict())
        for each in (model, twin):
            shard(each, mp_policy=policy)(batch()).backward()
        assert_same_state(whole(gradients(model)), whole(gradients(twin)))

    layer = nn.Linear(256, 256, bias=False).requires_grad_(False)
    apply_layerwise_upcasting(layer, E4M3, torch.bfloat16)
    fully_shard(layer, mp_policy=policy, reshard_after_forward=True)
    x = torch.randn(2, 256, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        y = layer(x)
    (gather,) = [event for event in profile.events() if event.name == "gloo:all_gather"]
    assert gather.input_shapes == [[128 * 258]]
    if torch.__version__ >= "2.13":  # older profilers do not tell
        assert gather.input_dtypes == ["unsigned char"]
    assert saved_bytes(y) == 0


def test_fsdp2_gathers_the_small_bytes_under_mixed_precision():
    run_ranks(2, _mixed_precision)


def _compiled():
    model = stored()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    torch.testing.assert_close(
        whole(train(shard(model)).state_dict()), train(stored()).state_dict()
    )


def test_compiled_blocks_train_under_fsdp2():
    run_ranks(2, _compiled)


def _fsdp1():
    cpu = torch.device("cpu")
    with pytest.raises(ValueError, match=r"FSDP1 cannot hold.*fully_shard"):
        FullyShardedDataParallel(stored(), device_id=cpu, use_orig_params=True)
    wrapped = FullyShardedDataParallel(net(), device_id=cpu, use_orig_params=True)
    with pytest.raises(ValueError, match="FSDP1 cannot hold"):
        apply_layerwise_upcasting(wrapped, E4M3, torch.float32)


def test_fsdp1_is_refused_in_either_order():
    run_ranks(1, _fsdp1)


def _save(path):
    for storage in (E4M3, torch.float16):
        dcp.save(get_model_state_dict(shard(stored(0, storage))), checkpoint_id=path / str(storage))


def _load(path):
    for storage in (E4M3, torch.float16):
        expected = stored(0, storage)
        for model in (shard(stored(1, storage)), shard(net(1))):
            state = get_model_state_dict(model)
            dcp.load(state, checkpoint_id=path / str(storage))
            set_model_state_dict(model, state)
            assert_same_state(whole(model.state_dict()), expected.state_dict())
            assert torch.equal(model(batch()), expected(batch()))

        model = shard(stored(1, storage))
        dcp.load(model.state_dict(), checkpoint_id=path / str(storage))
        assert torch.equal(model(batch()), expected(batch()))

    state = (model := shard(stored())).state_dict()
    memory = weakref.ref(state["embed.weight"].to_local().untyped_storage())
    del state
    assert memory() is None
    for write in (lambda t: t.mul_(2), lambda t: t.to_local().mul_(2)):
        write((model := shard(stored())).state_dict()["embed.weight"])
        with pytest.raises(RuntimeError, match=r"embed\.weight was changed in a state_dict"):
            model(batch())

    # Values that were never rounded, in shards and whole.
    model, expected = shard(stored(1)), stored().state_dict()
    model.load_state_dict(shard(net()).state_dict())
    assert_same_state(whole(model.state_dict()), expected)
    model = shard(stored(1))
    set_model_state_dict(model, net().state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same_state(whole(model.state_dict()), expected)


def _set_state():
    def wrapped(model):
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        return nn.parallel.DistributedDataParallel(model)

    def bytes_of(model):
        return [local(p).clone() for name, p in model.named_parameters() if "adapter" not in name]

    expected = stored(compute=torch.bfloat16).state_dict()
    for lay_out, broadcast, strict in itertools.product((shard, wrapped), *[(False, True)] * 2):
        options = StateDictOptions(True, strict=strict, broadcast_from_rank0=broadcast)
        is_given = not broadcast or dist.get_rank() == 0
        model = lay_out(stored(1, compute=torch.bfloat16))
        if not strict:  # An adapter alone leaves the stored bytes as they are.
            before = bytes_of(model)
            adapter = {k: v for k, v in net().state_dict().items() if "adapter" in k and is_given}
            set_model_state_dict(model, adapter, options=options)
            assert all(map(torch.equal, before, bytes_of(model)))
        result = set_model_state_dict(
            model, net().state_dict() if is_given else {}, options=options
        )
        assert not result.missing_keys and not result.unexpected_keys
        state = whole(get_model_state_dict(model))
        assert_same_state({key: state[key] for key in expected}, expected)

        # Scales and codes, as `zero_to_fp32` gives them.
        source, model = stored(compute=torch.bfloat16), lay_out(stored(1, compute=torch.bfloat16))
        codes = {k: v.detach() for k, v in source.named_parameters(remove_duplicate=False)}
        set_model_state_dict(model, codes if is_given else {}, options=options)
        state = whole(get_model_state_dict(model))
        assert_same_state({key: state[key] for key in expected}, expected)

    with torch.device("meta"):
        model = stored(1)
    set_model_state_dict(shard(model), net().state_dict(), options=StateDictOptions(True))
    assert_same_state(whole(model.state_dict()), stored().state_dict())

    for source, seed in ((net(), 0), (stored(1), 1)):
        model, state = shard(stored(1)), shard(source).state_dict()
        with torch.inference_mode():
            set_model_state_dict(model, state)
        assert torch.equal(model(batch()), stored(seed)(batch()))

    model = wrapped(stored(1))
    set_model_state_dict(model, stored().state_dict(), options=StateDictOptions(strict=False))
    assert torch.equal(model(batch()), stored()(batch()))


def test_set_model_state_dict_reaches_every_rank_and_through_wrappers():
    run_ranks(3, _set_state)


def test_a_checkpoint_goes_from_two_ranks_to_three_unchanged(tmp_path):
    run_ranks(2, _save, tmp_path)
    run_ranks(3, _load, tmp_path)


def _tensor_parallel():
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).requires_grad_(False)
    expected[2].weight.mul_(torch.logspace(0, -6, 8))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(expected), mesh["tp"], plan)
    twin = cast_with_twin(expected)
    apply_layerwise_upcasting(model, E4M3, torch.float32)
    fully_shard(model, mesh=mesh["dp"])
    model.load_state_dict(model.state_dict())
    assert_same_state(whole(model.state_dict()), twin.state_dict())
    x = torch.randn(3, 6, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (model, twin)))


def test_channels_that_tensor_parallelism_splits_share_a_scale():
    run_ranks(4, _tensor_parallel)


def _zero3(path, dtype):
    import deepspeed

    with InitContext():  # which puts its own `named_parameters` on each module
        model = net().to(dtype).float()  # The engine casts it.
    twin = cast_with_twin(model)
    engine = engine_for(model, dtype)
    codes = model.blocks[0].down.weight_codes
    assert (codes.numel(), codes.ds_tensor.nbytes) == (0, 60)
    assert model.blocks[0].down.weight.dtype == dtype
    with pytest.raises(RuntimeError, match="GatheredParameters"):
        model.blocks[0].down.weight.sum()
    assert torch.equal(losses(engine), losses(engine_for(twin, dtype)))
    expected = gathered_state(twin)
    assert list(model.state_dict()) == list(expected)

    assert engine.save_16bit_model(path)
    if torch.distributed.get_rank() == 0:
        saved = torch.load(path / "pytorch_model.bin")
        assert_same_state(saved, expected)
        assert saved["embed.weight"].data_ptr() == saved["head.weight"].data_ptr()

    engine.save_checkpoint(path)
    other = engine_for(stored(1), dtype)
    other.load_checkpoint(path)
    assert_same_state(gathered_state(other.module), expected)

    with pytest.raises(RuntimeError, match="ZeRO-3 has partitioned it"):
        model.load_state_dict(expected)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(net(2).to(dtype).state_dict())
    fresh = net(2).to(dtype)
    cast_with_twin(fresh, compute=dtype)
    assert_same_state(gathered_state(model), fresh.state_dict())
    with pytest.raises(ValueError, match=r"Apply it before deepspeed\.initialize"):
        apply_layerwise_upcasting(twin, E4M3, dtype)

    partitioned = net().to(dtype)
    deepspeed.zero.Init(module=partitioned, dtype=dtype)
    apply_layerwise_upcasting(partitioned, E4M3, dtype)
    assert partitioned.blocks[0].down.weight_codes.ds_tensor.nbytes == 60
    losses(engine_for(partitioned, dtype))
    assert_same_state(gathered_state(partitioned), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.quick_cases("dtype1")
def test_zero3_trains_on_small_partitions_and_restores_them(tmp_path, dtype):
    run_ranks(2, _zero3, tmp_path, dtype)
