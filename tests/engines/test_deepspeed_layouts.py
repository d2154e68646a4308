"""Under each of DeepSpeed's layouts, the engine stands for the whole model that the user built."""

import copy
import functools
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import paraminit
from paraminit import RankMismatchError, WeightsError, fingerprint
from paraminit._compat.zero import TESTED_VERSION
from paraminit.resuming import slots
from tests.engines import deepspeed_layouts as kit
from tests.engines.deepspeed_layouts import LAYOUTS, WORLD_SIZE
from tests.ranks import run_cases
from tests.zero import quick_deepspeed

pytest.importorskip("deepspeed")

QUICK = [("autotp_replicated_kv", 3), ("folded", 2), ("moe", 1), ("pipeline", 1), ("mpu", 0)]


def write_plainly(model, folder):
    if dist.get_rank() == 0:
        if isinstance(model, transformers.PreTrainedModel):
            model.save_pretrained(folder)
        else:
            folder.mkdir(parents=True)
            save_file(model.state_dict(), folder / "model.safetensors")
    dist.barrier()
    return folder


def assert_stands_for(engine, plain, folder):
    """By its fingerprint and its folder, through the engine and through its module."""
    expected = write_plainly(plain, folder / "plain")
    for number, model in enumerate((engine, engine.module)):
        if not engine.pipeline_parallelism:
            assert fingerprint(model) == fingerprint(plain)
        paraminit.save(model, ours := folder / str(number))
        assert {path.name for path in ours.iterdir()} == {path.name for path in expected.iterdir()}
        found, wanted = (load_file(each / "model.safetensors") for each in (ours, expected))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        for path in expected.glob("*.json"):
            assert json.loads((ours / path.name).read_text()) == json.loads(path.read_text())
    return expected


def live_values(engine):
    from deepspeed import zero

    with zero.GatheredParameters(list(engine.parameters())):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def step_beside(engine, plain):
    """One clipped step of SGD on the engine and on one process. Returns both norms."""
    replicas, norms = engine.data_parallel_group.size(), []
    for replica in range(replicas):
        (kit.loss_of(plain, kit.tokens_of(replica)) / replicas).backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
    torch.optim.SGD(plain.parameters(), lr=0.01).step()
    stock = engine._take_model_step  # a pipeline runs its whole step in one call

    def clip_and_step(*args, **kwargs):
        norms.append(paraminit.clip_grad_norm_(engine, 0.05))
        stock(*args, **kwargs)

    engine._take_model_step = clip_and_step
    kit.train_step(engine)
    del engine._take_model_step
    return norms[0], expected


def whole_cycle(name, stage, root):
    """DeepSpeed's own cut of a plain model is the oracle, in both directions."""
    layout, folder = LAYOUTS[name], Path(root, f"{name}-{stage}")
    engine, plain = layout.start(stage, optimizer=torch.optim.SGD), layout.plain()
    first = assert_stands_for(engine, plain, folder / "new")
    at_first = live_values(engine)

    torch.testing.assert_close(*step_beside(engine, plain), rtol=1e-4, atol=0)
    paraminit.save(engine, folder / "trained")
    paraminit.load(trained := layout.plain(seed=1), folder / "trained")
    torch.testing.assert_close(trained.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    assert_stands_for(engine, trained, folder / "again")
    assert fingerprint(trained) != fingerprint(layout.plain())
    if layout.own is None:
        cut_anew = layout.start(stage, model=copy.deepcopy(trained))
        torch.testing.assert_close(live_values(cut_anew), live_values(engine), rtol=0, atol=0)

    for model in (engine, engine.module):
        paraminit.load(model, folder / "trained")
        report = paraminit.load(model, first, strict=True)
        assert not {name for name, _ in model.named_parameters()} & set(report.initialized)
        torch.testing.assert_close(live_values(engine), at_first, rtol=0, atol=0)


def loads_master_weights(name, stage, root):
    """A step that changes nothing writes the master weights over the parameters."""
    layout, folder = LAYOUTS[name], Path(root, f"{name}-{stage}-bf16")
    engine, plain = layout.start(stage, "bf16", seed=1), layout.plain()
    paraminit.load(engine, write_plainly(plain, folder / "given"))
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    kit.train_step(engine)
    paraminit.save(engine, folder / "saved")
    found, wanted = (load_file(folder / each / "model.safetensors") for each in ("saved", "given"))
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key].to(found[key].dtype)) for key in wanted)


def from_a_pretrained_folder(name, stage, root):
    layout, folder = LAYOUTS[name], Path(root, f"{name}-{stage}-pretrained")
    given = write_plainly(layout.plain(seed=2), folder / "given")
    if layout.own is None:
        plain = transformers.AutoModelForCausalLM.from_pretrained(given)
        engine = layout.start(stage, model=copy.deepcopy(plain))
    else:
        plain, engine = layout.plain(seed=2), layout.start(stage)
        paraminit.materialize(engine, weights=given)
    assert_stands_for(engine, plain, folder)


def cases_for(pairs, root, checks=(whole_cycle, loads_master_weights, from_a_pretrained_folder)):
    return {
        f"{check.__name__}-{name}-{stage}": functools.partial(check, name, stage, root)
        for name, stage in pairs
        for check in checks
    }


def assert_refused(model, folder, match, clip=True):
    calls = [fingerprint, lambda m: paraminit.save(m, folder), lambda m: paraminit.load(m, {})]
    for call in [*calls, *([lambda m: paraminit.clip_grad_norm_(m, 1.0)] if clip else [])]:
        with pytest.raises(ValueError, match=match):
            call(model)
    assert not Path(folder).exists()


def a_layer_without_a_true_map_is_refused(folder):
    from deepspeed.module_inject.layers import GatherReplacedLayerParams, LinearLayer

    engine = LAYOUTS["autotp"].start(0)
    layer = engine.module.model.layers[1].mlp.up_proj
    with GatherReplacedLayerParams(list(layer.parameters()), layer):
        assert_refused(engine, folder, r"layers.1.mlp.up_proj.weight has the shape \(20, 24\)")
    layer.__class__ = type("Rotated", (LinearLayer,), {})
    assert_refused(engine, folder, "layers.1.mlp.up_proj is a Rotated")
    layer.__class__, layer.weight = LinearLayer, nn.Parameter(layer.weight.detach())
    assert_refused(engine, folder, "layers.1.mlp.up_proj.weight .* has no map")


def parts_without_marks_are_refused(folder):
    engine = LAYOUTS["mpu"].start(0)
    engine.module.register_buffer("slopes", torch.tensor([dist.get_rank() % 2]))
    for model in (engine, engine.module):
        with pytest.raises(RankMismatchError, match="slopes"):
            paraminit.save(model, folder)
    del engine.module.slopes
    engine.module.down.weight.partition_dim = -1
    assert_refused(engine.module, folder, "down.weight is marked .* partition_dim=-1", clip=False)
    engine.module.down.weight.tensor_model_parallel = False
    with pytest.raises(RankMismatchError, match=r"down\.weight"):
        paraminit.save(engine, folder)
    engine.backward(kit.loss_of(engine, kit.own_tokens(engine)))
    with pytest.raises(RankMismatchError, match=r"different gradients for down\.weight\."):
        paraminit.clip_grad_norm_(engine, 1.0)


def a_key_of_a_later_release_is_refused(folder):
    layout = kit.Layout(kit.Gated, {"context_parallel_size": 1})
    engine = layout.start(0)
    with mock.patch("deepspeed.__version__", TESTED_VERSION):
        assert fingerprint(engine) == fingerprint(layout.plain())
    with mock.patch("deepspeed.__version__", "99.0"):
        assert_refused(engine, folder, "sets context_parallel_size")
        assert_refused(engine.module, folder, "sets context_parallel_size", clip=False)


def experts_are_not_loaded_before_their_ranks_are_known(folder):
    kit.forget_groups()
    with pytest.raises(WeightsError, match=r"unused: .*deepspeed_experts\.2"):
        paraminit.load(kit.own_moe(), kit.whole_moe().state_dict())


def a_sharded_optimized_linear_is_refused(folder):
    from deepspeed.linear import LoRAConfig, OptimizedLinear

    kit.forget_groups()
    config = LoRAConfig(lora_r=2, base_weight_sharding=WORLD_SIZE)
    model = nn.Sequential(OptimizedLinear(8, 8, lora_config=config))
    assert_refused(model, folder, "0 is a LoRAOptimizedLinear with base_weight", clip=False)


def experts_that_are_cut_too_are_refused(folder):
    from deepspeed.moe.layer import MoE

    layer = MoE(4, nn.Linear(4, 4), 2, 2, enable_expert_tensor_parallelism=True)
    engine = LAYOUTS["mpu"].start(0, model=nn.Sequential(layer))
    assert_refused(engine, folder, "0 uses enable_expert_tensor_parallelism")


def what_autoep_cannot_be_traced_back_is_refused(folder):
    engine = LAYOUTS["autoep"].start(0)
    block = engine.module.model.layers[0].mlp
    assert_refused(block.experts, folder, "w1 holds experts that AutoEP has packed", clip=False)
    assert fingerprint(block) == fingerprint(LAYOUTS["autoep"].plain().model.layers[0].mlp)
    block.router.register_buffer("temperature", torch.ones(1))
    assert_refused(engine, folder, "mlp.router.temperature has no place", clip=False)

    model = nn.ModuleDict({"mlp": LAYOUTS["autoep"].plain().model.layers[0].mlp})
    settings = LAYOUTS["autoep"].settings["expert_parallel"]
    settings = {"expert_parallel": settings | {"moe_layer_pattern": "mlp", "top_k": 2}}
    engine = kit.Layout(None, settings).start(0, model=model)
    assert_refused(engine, folder, "mlp was replaced by AutoEP, and no transformers", clip=False)


def a_failed_load_changes_nothing(folder):
    """With a load hook, whose changes to the modules are undone by a snapshot of them."""
    layout = LAYOUTS["folded"]
    engine, weights = layout.start(1), layout.plain(seed=1).state_dict()
    engine.module.register_load_state_dict_pre_hook(lambda *_: None)
    before = dict(engine.named_parameters(remove_duplicate=False))
    with pytest.raises(WeightsError, match="gate_up_proj"):
        paraminit.load(engine, {k: v for k, v in weights.items() if "1.mlp.experts.g" not in k})
    with mock.patch("paraminit.loading.load.overwrite", side_effect=OSError("disk")):
        with pytest.raises(OSError, match="disk"):
            paraminit.load(engine, weights)
    after = dict(engine.named_parameters(remove_duplicate=False))
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert fingerprint(engine) == fingerprint(layout.plain())
    paraminit.load(engine, weights)
    assert fingerprint(engine) == fingerprint(layout.plain(seed=1))
    assert kit.train_step(engine).isfinite()


def a_stage_has_its_own_fingerprint_and_its_own_keys(folder):
    engine, plain = LAYOUTS["pipeline"].start(0), kit.Stacked()
    own = nn.ModuleDict(
        {name: plain.get_submodule(name) for name, _ in engine.module.named_children()}
    )
    assert fingerprint(engine) == fingerprint(own)
    with pytest.raises(WeightsError, match=r"1 unused: 9\.weight"):
        paraminit.load(engine, plain.state_dict() | {"9.weight": torch.ones(2)}, strict=True)


def regions_place_any_tensor_that_is_laid_out_as_a_parameter(folder):
    engine, plain = LAYOUTS["folded"].start(0), LAYOUTS["folded"].plain().state_dict()
    live = slots.describe(engine, engine.optimizer)
    assert live.members().keys() == plain.keys()
    for slot in live.slots:
        doubled, count = 2 * slot.tensor.detach().flatten(), 0
        for member in slot.members:
            fragment = member._replace(local_range=range(5, len(doubled)), offset=5)
            for box, values in slot.shard(fragment, doubled).boxes:
                assert torch.equal(values, 2 * plain[member.name][box])
                count += values.numel()
        assert count == len(doubled) - 5


def tp_model_init_gives_what_deepspeed_gathers(folder):
    from deepspeed.runtime.tensor_parallel import init_utils

    kit.forget_groups()
    deepspeed, plain = quick_deepspeed(), LAYOUTS["autotp"].plain()
    config = kit.Layout(None).config(2)
    with mock.patch.object(init_utils, "_TP_MODEL_INIT_ARGS", None):
        model = deepspeed.tp_model_init(copy.deepcopy(plain), 2, torch.float32)
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert engine.autotp_size() == 2
    kit.train_step(engine)
    gathered = [engine._consolidated_16bit_state_dict()]
    dist.broadcast_object_list(gathered)
    plain.load_state_dict(gathered[0])
    assert_stands_for(engine, plain, folder)


def an_embedding_may_be_cut_by_columns(folder):
    rules = kit.rules((r".*embed_tokens\.weight", "row", {}))
    layout = kit.autotp("llama", partition_config=rules)
    engine = layout.start(3)
    assert engine.module.model.embed_tokens.embedding_dim == kit.WIDTH // 2
    assert_stands_for(engine, layout.plain(), folder)


def heads_may_be_dealt_out_in_blocks(folder):
    """CodeGen's fused projection, whose map has several pieces for each rank."""
    from deepspeed.module_inject.layers import fused_LinearLayer
    from deepspeed.module_inject.tp_shard import AutoTPMeta

    kit.forget_groups()
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    plain = kit.causal_lm("codegen", hidden_size=32, rotary_dim=2, **heads)
    model, meta = copy.deepcopy(plain), AutoTPMeta.from_model_config(plain.config)
    for block in model.transformer.h:
        block.attn.qkv_proj = fused_LinearLayer(
            block.attn.qkv_proj, kit.shared_mpu().tensor, fused_module=block, tp_meta=meta
        )
    assert fingerprint(model) == fingerprint(plain)


def the_heuristics_cut_packed_projections(folder):
    layout = kit.autotp("phi3")
    with mock.patch("deepspeed.runtime.tensor_parallel.config._get_hf_tp_plan", lambda _: None):
        engine = layout.start(2)
    kinds = {type(module).__name__ for module in engine.modules()}
    assert {"fused_LinearLayer", "GateUpPack_LinearLayer"} <= kinds
    assert_stands_for(engine, layout.plain(), folder)


def sequence_parallel_ranks_are_replicas(folder):
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    kit.forget_groups()
    parallel_state_sp.initialize_sequence_parallel(2)
    layout = kit.Layout(kit.Gated, mpu=lambda: parallel_state_sp)
    for stage in (2, 3):
        engine, plain = layout.start(stage), layout.plain()
        assert engine.sequence_parallel_size == 2
        assert_stands_for(engine, plain, folder / str(stage))


def an_adapter_is_saved_and_loaded_whole(folder):
    import peft

    def build(seed=0):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(LAYOUTS["autoep"].plain(seed=seed), config)

    settings = LAYOUTS["autoep"].settings["expert_parallel"]
    pattern = {"moe_layer_pattern": r".*layers\.\d+\.mlp"}
    engine = kit.Layout(build, {"expert_parallel": settings | pattern}).start(0)
    assert fingerprint(engine) == fingerprint(build())
    paraminit.save(engine, folder)
    found = load_file(folder / "adapter_model.safetensors")
    torch.testing.assert_close(found, peft.get_peft_model_state_dict(build()), rtol=0, atol=0)
    paraminit.load(engine, build(1).state_dict())
    assert fingerprint(engine) == fingerprint(build(1))


def an_adapter_that_autotp_has_dropped_is_refused(folder):
    import peft

    def added(model, config):
        model.add_adapter(config)
        return model

    only_o_proj = {"partition_config": kit.rules((r".*o_proj\.weight", "row", {}))}
    for add, settings, lost in (
        (peft.get_peft_model, {}, "q_proj"),
        (added, {}, "q_proj"),
        (added, only_o_proj, "o_proj"),
    ):
        layout = kit.autotp("llama", **settings)
        model = add(layout.plain(), peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
        model.requires_grad_()
        with pytest.raises(ValueError, match=rf"no layer in model.layers.0.self_attn.{lost}"):
            paraminit.save(layout.start(0, model=model), folder)
        assert not folder.exists()


def a_stage_may_hold_no_layer_of_an_adapter(folder):
    import peft

    def build():
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], layers_to_transform=[1])
        (model := LAYOUTS["autotp"].plain()).add_adapter(config)
        return model

    stage = build()
    stage.model.layers[dist.get_rank() % 2] = nn.Identity()
    paraminit.save(stage, folder)
    whole = peft.get_peft_model_state_dict(build())
    expected = {f"base_model.model.{key}": tensor for key, tensor in whole.items()}
    found = load_file(folder / "adapter_model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    stage.model.layers[1] = nn.Identity()
    with pytest.raises(ValueError, match="'default' has no layer on any rank"):
        paraminit.save(stage, folder)


class OtherExperts(transformers.PreTrainedModel):
    """One block, whose experts are stored in another way than those of transformers' models."""

    def __init__(self, config):
        super().__init__(config)
        self.mlp = nn.Module()
        self.mlp.chooser = nn.Linear(6, 4)
        shapes = {"a": (10, 6), "b": (6, 5)} if config.is_fused else {"a": (5, 6), "b": (6, 5)}
        shapes |= {} if config.is_fused else {"c": (5, 6)}
        if config.storage == "list":
            self.mlp.bank = nn.ModuleList(
                nn.ModuleDict({k: nn.Linear(*s[::-1], bias=False) for k, s in shapes.items()})
                for _ in range(4)
            )
        else:
            order = -1 if config.storage == "transposed" else 1
            packed = {key: torch.randn(4, *shape[::order]) for key, shape in shapes.items()}
            self.mlp.bank = nn.ParameterDict(packed)
        self.post_init()


def autoep_takes_experts_that_are_stored_in_other_ways(folder):
    def build(seed=0):
        torch.manual_seed(seed)
        return OtherExperts(transformers.PreTrainedConfig(storage=storage, is_fused=is_fused))

    ways = [("list", False), ("list", True), ("transposed", True), ("stacked", False)]
    for storage, is_fused in ways:
        names = {"router_pattern": "chooser", "expert_pattern": "bank", "moe_layer_pattern": "mlp"}
        names |= {"expert_w1": "a", "expert_w2": "b", "expert_w3": None if is_fused else "c"}
        settings = LAYOUTS["autoep"].settings["expert_parallel"] | names | {"top_k": 2}
        layout = kit.Layout(build, {"expert_parallel": settings})
        engine = layout.start(3)
        assert_stands_for(engine, build(), folder / f"{storage}-{is_fused}")
        paraminit.load(engine, build(1).state_dict())
        expected = live_values(layout.start(3, seed=1))
        torch.testing.assert_close(live_values(engine), expected, rtol=0, atol=0)


QUICK_SPECIAL = (
    a_layer_without_a_true_map_is_refused,
    parts_without_marks_are_refused,
    a_key_of_a_later_release_is_refused,
    experts_are_not_loaded_before_their_ranks_are_known,
    a_stage_has_its_own_fingerprint_and_its_own_keys,
)
SLOW_SPECIAL = (
    a_sharded_optimized_linear_is_refused,
    experts_that_are_cut_too_are_refused,
    what_autoep_cannot_be_traced_back_is_refused,
    autoep_takes_experts_that_are_stored_in_other_ways,
    a_failed_load_changes_nothing,
    regions_place_any_tensor_that_is_laid_out_as_a_parameter,
    an_embedding_may_be_cut_by_columns,
    heads_may_be_dealt_out_in_blocks,
    the_heuristics_cut_packed_projections,
    an_adapter_is_saved_and_loaded_whole,
    an_adapter_that_autotp_has_dropped_is_refused,
    a_stage_may_hold_no_layer_of_an_adapter,
    sequence_parallel_ranks_are_replicas,
    tp_model_init_gives_what_deepspeed_gathers,
)


def special_cases(checks, root):
    return {each.__name__: functools.partial(each, Path(root, each.__name__)) for each in checks}


def quick_cases(root):
    return cases_for(QUICK, root, [whole_cycle]) | special_cases(QUICK_SPECIAL, root)


@pytest.fixture(scope="module")
def quick_outcomes(tmp_path_factory):
    return run_cases(WORLD_SIZE, quick_cases, tmp_path_factory.mktemp("quick"))


@pytest.fixture(scope="module")
def special_outcomes(tmp_path_factory):
    return run_cases(WORLD_SIZE, special_cases, SLOW_SPECIAL, tmp_path_factory.mktemp("special"))


@pytest.mark.parametrize("case", quick_cases(""))
def test_one_case_of_each_kind(case, quick_outcomes):
    assert quick_outcomes[case] is None, quick_outcomes[case]


@pytest.mark.slow
@pytest.mark.parametrize("case", special_cases(SLOW_SPECIAL, ""))
def test_refusals_and_rare_layouts(case, special_outcomes):
    assert special_outcomes[case] is None, special_outcomes[case]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_stage_of(name, tmp_path):
    pairs = [(name, stage) for stage in LAYOUTS[name].stages]
    outcomes = run_cases(WORLD_SIZE, cases_for, pairs, tmp_path)
    assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))
