import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from paraminit import InitContext, NotMaterializedError, is_lazy, materialize, shard
from tests.oracle import MODELS, assert_same, cast, lazily, llama, module, plainly, vit, whole
from tests.ranks import run_ranks

TOKENS = torch.arange(96).view(12, 8) * 7 % 101


def losses(model, parts=1, part=0):
    """Three steps, on this rank's share of one batch."""
    optimizer = torch.optim.SGD(model.eval().parameters(), lr=0.1)
    batch, found = TOKENS.chunk(parts)[part], []
    inputs = {"input_ids": batch, "labels": batch}
    if model.main_input_name == "pixel_values":
        inputs = {
            "pixel_values": batch.repeat(1, 96).view(-1, 3, 16, 16) / 50,
            "labels": batch[:, 0] % 2,
        }
    for _ in range(3):
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def shard_and_train():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for build in MODELS:
        plain = plainly(build)
        state = torch.get_rng_state()
        model = shard(lazily(build))
        report = materialize(model)
        assert torch.equal(torch.get_rng_state(), state)
        assert_same(model, plain)
        assert list(model.managed_parameters()) == list(model.parameters())
        owned = sum(p.to_local().nbytes for p in model.parameters())
        assert sum(e.bytes for e in report.tensors if e.kind == "parameter") == owned
        if build is vit and ranks > 2:
            assert rank < 2 or model.classifier.weight.to_local().numel() == 0

        mean = losses(model, ranks, rank) / ranks
        dist.all_reduce(mean)
        torch.testing.assert_close(mean, losses(plain))
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(ours), theirs)

        model = shard(lazily(build, dtype=torch.bfloat16))
        materialize(model)
        assert_same(model, cast(plainly(build), torch.bfloat16))
        assert_same(shard(plainly(InitContext()(build))), plainly(build))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.quick_cases("^3$")
def test_sharded_models_equal_a_plain_build_and_train_like_one(ranks):
    run_ranks(ranks, shard_and_train)


def shard_every_layer():
    from tests.context.test_models import LAYERS, make_layer

    for name in LAYERS:
        plain = plainly(lambda name=name: make_layer(name))
        if list(plain.parameters()):
            model = lazily(lambda name=name: nn.Sequential(make_layer(name)))
            materialize(shard(model))
            assert_same(model[0], plain)


def test_every_torch_layer_can_be_sharded():
    run_ranks(3, shard_every_layer)


def marked_llama():
    model = llama()
    model.model.norm.weight.no_decay = True
    return model


def stock_fully_shard():
    model, mesh = lazily(marked_llama), init_device_mesh("cpu", (dist.get_world_size(),))
    early = torch.optim.AdamW(model.parameters())
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    late = list(model.parameters())
    with pytest.raises(NotMaterializedError, match="materialize"):
        model(TOKENS)
    with pytest.raises(NotMaterializedError, match="materialize"):
        model.lm_head.weight.full_tensor()
    materialize(model)
    assert_same(model, plainly(llama))
    assert all(a is b for a, b in zip(late, model.parameters(), strict=True))
    assert model.model.norm.weight.no_decay
    with pytest.raises(NotMaterializedError, match="optimizer after sharding"):
        early.step()
    torch.testing.assert_close(losses(model), losses(plainly(llama)))


def test_stock_fully_shard_gives_the_same_and_stale_optimizers_raise():
    run_ranks(3, stock_fully_shard)


def tied_across_blocks():
    model = llama(num_hidden_layers=4, intermediate_size=101)
    first, second, third, _ = model.model.layers
    first.mlp.up_proj.weight = model.lm_head.weight
    third.mlp.up_proj = second.mlp.up_proj
    return model


def options_and_ties():
    model = lazily(tied_across_blocks)
    with pytest.warns(UserWarning, match="2 blocks share parameters"):
        materialize(shard(model))
    assert [isinstance(b, FSDPModule) for b in model.model.layers] == [True, False, False, True]
    plain = plainly(tied_across_blocks)
    assert_same(model, plain)
    torch.testing.assert_close(losses(model), losses(plain))

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = lazily(marked_llama, dtype=torch.bfloat16, keep_fp32="norm")
    materialize(shard(model, blocks="LlamaMLP", mp_policy=policy))
    assert isinstance(model.model.layers[0].mlp, FSDPModule)
    assert not isinstance(model.model.layers[0], FSDPModule)
    assert model.model.norm.weight.dtype == torch.float32 and model.model.norm.weight.no_decay
    first, _, last = losses(model)
    assert last < first


def test_ties_options_and_mixed_dtypes_are_grouped_as_fsdp2_needs():
    run_ranks(2, options_and_ties)


@module
def with_a_scalar(self):
    self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    self.temperature = nn.Parameter(torch.ones(()))


def bad_input():
    cube = init_device_mesh("cpu", (1, 1, 2))
    first_only = DeviceMesh("cpu", [0])
    cases = [
        (llama, {"blocks": "LlamaDecoder"}, ValueError, "Did you mean 'LlamaDecoderLayer'"),
        (llama, {"mesh": cube}, ValueError, "3 dimensions"),
        (llama, {"mesh": 2}, TypeError, "init_device_mesh"),
        (llama, {"mp_polcy": None}, TypeError, "no option 'mp_polcy'"),
        (llama, {"shard_placement_fn": lambda p: Shard(1)}, ValueError, "input_layernorm.weight"),
        (lambda: nn.ModuleList([nn.Linear(2, 2)]), {}, TypeError, "forward"),
        (lambda: nn.LazyLinear(2), {}, ValueError, "weight has no shape"),
    ]
    if torch.__version__ >= "2.13":  # which has this option
        cases.append(
            (with_a_scalar, {"dp_mesh_dims": "dp"}, ValueError, r"temperature is 0-d.*\(1,\)")
        )
    if dist.get_rank():
        cases.append((llama, {"mesh": first_only}, ValueError, "Rank 1 is not in"))
    for build, options, error, message in cases:
        model = lazily(build)
        with pytest.raises(error, match=message):
            shard(model, **options)
        assert not any(isinstance(part, FSDPModule) for part in model.modules())
    with pytest.raises(ValueError, match="already sharded"):
        shard(shard(lazily(llama)))


def test_bad_input_is_refused_before_anything_changes():
    run_ranks(2, bad_input)


def without_a_process_group(launcher):
    if not launcher:
        for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        os.environ["WORLD_SIZE"] = "2"
        with pytest.raises(RuntimeError, match="RANK is not set"):
            shard(lazily(llama))
        del os.environ["WORLD_SIZE"]
    model = shard(lazily(llama))
    assert is_lazy(model) and isinstance(model.lm_head.weight, DTensor)
    materialize(model)
    assert_same(model, plainly(llama))
    return dist.get_world_size()


@pytest.mark.parametrize(("launcher", "ranks"), [(True, 2), (False, 1)])
def test_shard_starts_the_process_group(launcher, ranks):
    if ranks > torch.cuda.device_count() > 0:
        pytest.skip("needs a GPU for each rank")
    assert run_ranks(ranks, without_a_process_group, launcher, backend=None) == [ranks] * ranks
