import pytest
import torch
import torch.distributed as dist
from torch import nn

import paraminit
from paraminit import ConfigError, WeightsError, prepare
from paraminit.engines import ENGINES
from tests.oracle import assert_same, lazily, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, zero_config

ALONE = {"sharding": {"engine": "none"}}
EVERYTHING = {
    "norms": {"low_precision": True, "fast": True},
    "storage": True,
    "checkpointing": True,
    "compile": {"backend": "aot_eager"},
    **ALONE,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 64).requires_grad_(False)
        self.down = nn.Linear(64, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).sin().sin())


def build():
    return nn.Sequential(Block(), Block(), Block(), Block())


def modes(model):
    return [getattr(block.forward, "mode", None) for block in model]


def state_of(model):
    return [
        (type(m), set(vars(m)), [(name, id(p), p.dtype) for name, p in m.named_parameters()])
        for m in model.modules()
    ]


def test_one_process_needs_no_process_group_and_gets_the_plain_weights():
    model = lazily(build)
    assert prepare(model, ALONE) is model
    assert not dist.is_initialized()
    assert_same(model, plainly(build))


def test_blocks_serve_checkpointing_and_the_compiler():
    config = {"blocks": "down", "checkpointing": {"target": 1}, "compile": {"backend": "eager"}}
    model = prepare(lazily(build), config | ALONE)
    assert [name for name, m in model.named_modules() if "forward" in vars(m)] == ["0.down"]
    compiled = [name for name, m in model.named_modules() if m._compiled_call_impl]
    assert compiled == [f"{number}.down" for number in range(4)]


def test_a_model_without_blocks_is_compiled_whole():
    assert prepare(nn.Linear(2, 2), {"compile": {"backend": "eager"}} | ALONE)._compiled_call_impl


def test_the_storage_keys_reach_the_cast():
    storage = {"dtype": "e5m2", "compute_dtype": "bf16", "scaling": "none", "skip": "^0"}
    model, plain = prepare(lazily(build), {"storage": storage} | ALONE), plainly(build)
    assert torch.equal(model[0].up.weight, plain[0].up.weight)
    assert torch.equal(model[1].up.weight, plain[1].up.weight.to(torch.float8_e5m2).bfloat16())


def test_stored_weights_compute_in_their_own_dtype_by_default():
    model = prepare(lazily(build, dtype=torch.bfloat16), {"storage": True} | ALONE)
    assert model[0].up.weight.dtype == torch.bfloat16
    assert model[0].up.weight_codes.dtype == torch.uint8


def test_a_budget_is_met_as_on_the_model_after_its_other_steps():
    batch, steps = torch.zeros(64, 8), {"storage": True, "norms": {"low_precision": True}} | ALONE
    with torch.autocast("cpu", torch.bfloat16):
        by_hand = prepare(lazily(build), steps)
        paraminit.apply_block_checkpointing(by_hand, budget="80KB", example_inputs=batch)
        config = steps | {"checkpointing": {"budget": "80KB"}}
        model = prepare(lazily(build), config, example_inputs=batch)
    assert modes(model) == modes(by_hand)
    assert 0 < modes(model).count(None) < 4


def test_a_budget_that_everything_fits_checkpoints_nothing():
    config = {"checkpointing": {"budget": "1GB"}} | ALONE
    assert modes(prepare(lazily(build), config, example_inputs=torch.zeros(2, 8))) == [None] * 4


MISFITS = [
    ({"blocks": "Blok"}, "blocks: .*Did you mean 'Block'"),
    ({"checkpointing": {"target": [9]}}, "checkpointing.target: Block 9 is out of range"),
    ({"checkpointing": {"target": "frist-2"}}, "checkpointing.target: .*Did you mean 'first-2'"),
    ({"checkpointing": {"budget": "1GB"}}, "checkpointing.budget: .*example_inputs="),
    ({"storage": {"skip": "up"}}, "storage: Only frozen weights are stored"),
    ({"storage": {"skip": "."}}, "storage: No weight would be stored .matches"),
    ({"storage": {"skip_classes": "Linaer"}}, "storage.skip_classes: .*Did you mean 'Linear'"),
    ({"compile": {"backend": "inducter"}}, "compile.backend: .*Did you mean 'inductor'"),
    ({"compile": {"mode": "fastest"}}, "compile.mode: .*max-autotune"),
    ({"materialize": {"device": "cuda:99"}}, "materialize.device: .*not available"),
]


@pytest.mark.parametrize(("change", "message"), MISFITS)
def test_a_config_that_does_not_fit_the_model_changes_nothing(change, message, tmp_path):
    model = lazily(build)
    before = state_of(model)
    paraminit.Config.load(EVERYTHING | change).save(tmp_path / "recipe.json")
    with pytest.raises(ConfigError, match=f"(?s)recipe.json: {message}"):
        prepare(model, tmp_path / "recipe.json")
    assert state_of(model) == before


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    model, path = lazily(build), tmp_path / "weights.pt"
    before = state_of(model)
    with pytest.raises(FileNotFoundError, match=r"weights\.pt"):
        prepare(model, EVERYTHING | {"materialize": {"weights": path}})
    torch.save(build().state_dict() | {"0.up.weight": torch.ones(3, 8)}, path)
    with pytest.raises(WeightsError, match="shape mismatch"):
        prepare(model, EVERYTHING | {"materialize": {"weights": path}})
    overlap = {"materialize": {"weights": path, "on_mismatch": "overlap"}}
    with pytest.raises(ConfigError, match=r"0\.up\.weight .* cannot be loaded in part"):
        prepare(model, EVERYTHING | overlap)
    assert state_of(model) == before
    prepare(model, EVERYTHING | overlap | {"storage": {"skip": r"0\.up"}})
    assert torch.equal(model[0].up.weight[:3], torch.ones(3, 8))


def with_transposed_tie():
    model = build()
    model.square = nn.Parameter(torch.ones(2, 2))
    model.mirror = nn.Parameter(model.square.detach().t())
    return model


ZERO2, ZERO3 = ({"deepspeed": zero_config(stage)} for stage in (2, 3))
# The model, what is changed in EVERYTHING, and the message.
REFUSED = [
    (build, {"sharding": {"engine": "fsdp1"}}, "storage: FSDP1 flattens"),
    (
        build,
        {
            "storage": None,
            "sharding": {"engine": "fsdp1", "replicas": 2, "reshard_after_forward": "no"},
        },
        "sharding.reshard_after_forward: FSDP1",
    ),
    (build, {"sharding": {"tensor_parallel": 2}}, "storage: Tensor parallelism"),
    (build, {"sharding": ZERO3}, "compile: ZeRO-3"),
    (
        build,
        {"compile": {"fullgraph": True}, "checkpointing": {"target": {"offload": [1]}}},
        "compile.fullgraph: Offloading",
    ),
    (build, {"sharding": ZERO2, "materialize": {"device": "cpu"}}, "materialize.device: DeepSpeed"),
    (build, {"sharding": {"replicas": 3}}, "sharding.replicas: 3 does not divide the 2"),
    (build, {"sharding": {"deepspeed": "absent.json"}}, "sharding.deepspeed: There is no"),
    (build, {"sharding": {"deepspeed": {"bf16": {"enabled": "auto"}}}}, "sharding.deepspeed: bf16"),
    (with_transposed_tie, {"sharding": None}, "sharding.engine: mirror is a view"),
    (
        lambda: build().requires_grad_(False),
        {"sharding": {"engine": "ddp"}},
        "sharding.engine: DDP needs a trainable",
    ),
]


def refusal(model, config, **options):
    before = state_of(model)
    try:
        prepare(model, config, **options)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        assert state_of(model) == before
        return str(error)


def refuse_everything():
    told = [refusal(lazily(make), EVERYTHING | change) for make, change, _ in REFUSED]
    absent = {"materialize": {"weights": "/absent/weights.pt"}} if dist.get_rank() else {}
    return {
        "combinations": told,
        "one rank": refusal(lazily(build), EVERYTHING | {"sharding": None} | absent),
        "twice": refusal(prepare(lazily(build), {}), EVERYTHING),
        "other engine": refusal(lazily(build, deepspeed=zero_config(3)), {}),
    }


def one_step(sharding):
    model = prepare(lazily(build), {"sharding": sharding})
    output = model(torch.ones(2, 8))
    blocks = model.module if sharding["engine"] == "fsdp1" else model
    gathered = blocks[0].down.weight
    stays = type(gathered).__name__ != "DTensor" and gathered.untyped_storage().nbytes() > 0
    stays = stays and gathered.shape == (8, 64)
    output.sum().backward()
    held = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    return {"dtype": output.dtype, "stays": stays, "held": held}


def try_sharding_keys():
    changes = {
        "plain": {},
        "replicas": {"replicas": 2},
        "bf16": {"param_dtype": "bf16", "reduce_dtype": "fp32"},
        "kept": {"reshard_after_forward": False},
    }
    return {
        (engine, name): one_step({"engine": engine} | change)
        for engine in ("fsdp2", "fsdp1")
        for name, change in changes.items()
    }


def over_tensor_parallelism():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, model = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor")), lazily(build)
    parallelize_module(model, mesh["tensor"], {"*.up": ColwiseParallel()})
    told = [refusal(model, {"storage": True}, mesh=mesh["data"])]
    told.append(refusal(model, {"sharding": {"engine": "ddp"}}, mesh=mesh["data"]))
    assert_same(prepare(model, {}, mesh=mesh["data"]), plainly(build))
    return told


def on_every_rank():
    quick_deepspeed()
    refused = refuse_everything()  # It starts with no process group.
    return refused | {"keys": try_sharding_keys(), "tensor": over_tensor_parallelism()}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, on_every_rank, backend=None)


def test_combinations_that_cannot_work_are_refused_up_front(ranks):
    for rank in ranks:
        for told, (_, _, message) in zip(rank["combinations"], REFUSED, strict=True):
            assert told.startswith(message)
    for each in (refusal for engine in ENGINES for refusal in engine.refusals):
        assert f"{each.key}: {each.why}" in ranks[0]["combinations"]


def test_a_check_that_fails_on_one_rank_stops_all(ranks):
    assert "rank 1 failed" in ranks[0]["one rank"]
    assert all("/absent/weights.pt" in rank["one rank"] for rank in ranks)


def test_a_model_that_belongs_to_an_engine_is_refused(ranks):
    assert "Call prepare() once" in ranks[0]["twice"]
    assert "built for DeepSpeed" in ranks[0]["other engine"]


@pytest.mark.parametrize("engine", ["fsdp2", "fsdp1"])
def test_the_sharding_keys_reach_the_engine(engine, ranks):
    seen, total = ranks[0]["keys"], sum(p.numel() for p in build().parameters())
    plain = {"dtype": torch.float32, "stays": False, "held": total // 2}
    assert seen[engine, "plain"] == plain
    assert seen[engine, "replicas"]["held"] == total
    assert seen[engine, "bf16"] == plain | {"dtype": torch.bfloat16}
    assert seen[engine, "kept"] == plain | {"stays": True}


def test_a_split_model_refuses_lazy_storage_and_other_engines(ranks):
    storage, ddp = ranks[0]["tensor"]
    assert "is sharded and has no values yet" in storage
    assert "mesh= is for the engine fsdp2" in ddp
