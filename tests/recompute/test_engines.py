"""Each engine trains a checkpointed model exactly as one process trains a plain one."""

import functools

import pytest
import torch
import torch.distributed as dist

from paraminit import apply_block_checkpointing
from paraminit.modules.matcher import plain_name
from paraminit.modules.selector import find_blocks
from paraminit.recompute.apply import choose_policy
from tests.ranks import run_ranks
from tests.recompute.models import allocated_by_forward, build, loss_of

MIXED = {"full": [0], "selective": [1], "offload": "range-2-3"}
PARTS = {"mlp": "all", "selective": "attention"}
RATE = 0.1


class Engine:
    def __init__(self, model):
        self.model = self.wrap(model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=RATE)

    def wrap(self, model):
        return model

    def step(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return self.model.state_dict()


class DDP(Engine):
    def wrap(self, model):
        return torch.nn.parallel.DistributedDataParallel(model)

    def weights(self):
        return self.model.module.state_dict()


class FSDP2(Engine):
    def wrap(self, model, blocks=None, **options):
        from torch.distributed.fsdp import fully_shard

        for block in find_blocks(model, blocks):
            fully_shard(block.module, **options)
        return fully_shard(model, **options)

    def weights(self):
        return {name: p.full_tensor() for name, p in self.model.state_dict().items()}


class FSDP2InsideBlocks(FSDP2):
    def wrap(self, model):
        return super().wrap(model, "mlp")


class CompiledFSDP2(FSDP2):
    def wrap(self, model):
        for block in find_blocks(model):
            block.module.compile(backend="aot_eager")
        return super().wrap(model)


class FSDP1(Engine):
    blocks = None

    def wrap(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import CustomPolicy

        blocks = {block.module for block in find_blocks(model, self.blocks)}
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(blocks.__contains__),
            device_id=torch.device("cpu"),
            use_orig_params=not all(p.requires_grad for p in model.parameters()),
        )

    def weights(self):
        with self.model.summon_full_params(self.model):
            return {plain_name(n): p.detach().clone() for n, p in self.model.named_parameters()}


class FSDP1InsideBlocks(FSDP1):
    blocks = "mlp"


class Zero3(Engine):
    def __init__(self, model):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": 3,
                "reduce_bucket_size": 10**5,
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
            },
        }
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self, loss):
        self.model.backward(loss)
        self.model.step()

    def weights(self):
        from deepspeed.utils import safe_get_full_fp32_param

        named = self.model.module.named_parameters()
        return {name: safe_get_full_fp32_param(p) for name, p in named if p.requires_grad}


def model_and_batch(kind):
    if kind != "frozen":
        return build(kind)
    model, batch = build("llama", use_cache=True)
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.v_proj.requires_grad_()
    return model, batch


def share_of(batch, rank):
    return {name: tensor.chunk(2)[rank] for name, tensor in batch.items()}


def seeded_loss(model, batch, step, rank):
    torch.manual_seed(2 * step + rank)
    return loss_of(model(**share_of(batch, rank)))


@functools.cache
def policy_in_one_process(kind):
    model, batch = model_and_batch(kind)
    batch = share_of(batch, 0)
    budget = allocated_by_forward(model, batch) // 2
    return budget, choose_policy(model, budget=budget, example_inputs=batch)


def train(engine_class, kind, budget, expected):
    """Three steps: with a policy from before sharding, then with two from after."""
    (plain, batch), (model, _) = model_and_batch(kind), model_and_batch(kind)
    rank, calls = dist.get_rank(), []
    apply_block_checkpointing(model, MIXED)
    if engine_class is not CompiledFSDP2:
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_: calls.append(None))
    engine, oracle = engine_class(model), Engine(plain)
    for step in range(3):
        if step == 1 and budget:
            mine = share_of(batch, rank)
            policy = apply_block_checkpointing(engine.model, budget=budget, example_inputs=mine)
            assert policy.modes == expected.modes
            assert policy.activation_bytes == expected.activation_bytes
        if step == 2:
            apply_block_checkpointing(engine.model, PARTS)
        loss = seeded_loss(engine.model, batch, step, rank)
        calls.clear()
        engine.step(loss)
        assert calls or engine_class is CompiledFSDP2, "nothing was recomputed"
        oracle.step(sum(seeded_loss(plain, batch, step, r) for r in range(2)) / 2)
    weights, wanted = engine.weights(), oracle.weights()
    assert {name for name, p in plain.named_parameters() if p.requires_grad} <= set(weights)
    torch.testing.assert_close(weights, {name: wanted[name] for name in weights})


def train_each(engine_class, budgets):
    for kind, (budget, expected) in budgets.items():
        train(engine_class, kind, budget, expected)


ENGINES = [DDP, FSDP2, FSDP1, Zero3]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.quick_cases("Zero3|FSDP2")
def test_llama_trains_and_all_ranks_choose_what_one_process_does(engine):
    budgets = {"llama": policy_in_one_process("llama"), "frozen": (None, None)}
    run_ranks(2, train_each, engine, budgets)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_t5_vit_and_a_unet_train(engine):
    budgets = {kind: policy_in_one_process(kind) for kind in ("t5", "vit", "unet")}
    run_ranks(2, train_each, engine, budgets)


@pytest.mark.parametrize(
    "engine",
    [FSDP2InsideBlocks, FSDP1InsideBlocks, pytest.param(CompiledFSDP2, marks=pytest.mark.slow)],
)
def test_other_arrangements_train(engine):
    run_ranks(2, train_each, engine, {"llama": (None, None)})


def mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    (model, batch), (plain, _) = build("vit"), build("vit")
    FSDP2.wrap(None, model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    expected = choose_policy(plain.bfloat16(), 1, example_inputs=batch)
    return choose_policy(model, 1, example_inputs=batch).activation_bytes, expected.activation_bytes


def test_the_prediction_uses_fsdps_mixed_precision():
    [(predicted, in_bf16)] = run_ranks(1, mixed_precision)
    assert predicted == pytest.approx(in_bf16, rel=0.01)
