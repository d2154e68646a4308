import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paraminit import apply_block_checkpointing
from paraminit.recompute.policy import MODES
from tests.recompute.models import (
    MODELS,
    Layer,
    Toy,
    allocated_by_forward,
    assert_equal,
    build,
    gradients,
    recomputed,
)

BATCH = {"x": torch.linspace(-1, 1, 32).view(4, 8)}
RECOMPUTING = ("full", "selective")
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def assert_trains_alike(model, batch, mode, steps=1, **options):
    """Gradients, buffers and the generator all end as they do without checkpointing."""
    plain = copy.deepcopy(model)
    apply_block_checkpointing(model, mode=mode, **options)
    for _ in range(steps):
        assert_equal(gradients(model, batch), gradients(plain, batch))
        assert_equal(model.state_dict(), plain.state_dict())
    return plain


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_are_bit_equal_with_dropout_and_autocast(kind, autocast):
    model, batch = build(kind, **{"attention_dropout": 0.1} if kind == "llama" else {})
    expected = gradients(model, batch, autocast)
    mixed = {"full": [0], "selective": {"attention": [1]}, "offload": {"mlp": [1]}}
    for target in ({"full": "all"}, {"selective": "all"}, {"offload": "all"}, mixed):
        apply_block_checkpointing(model, target)
        assert_equal(gradients(model, batch, autocast), expected)


def test_selective_repeats_no_matmul_and_holds_less_than_none():
    model, batch = build("llama")
    flops, held = {}, {}
    for mode in ("none", *RECOMPUTING):
        apply_block_checkpointing(model, "none" if mode == "none" else {mode: "all"})
        with FlopCounterMode(display=False) as counter:
            gradients(model, batch)
        flops[mode], held[mode] = counter.get_total_flops(), allocated_by_forward(model, batch)
    assert flops["none"] == flops["selective"] < flops["full"]
    assert held["full"] < held["selective"] < held["none"]


def test_selective_keeps_a_matmul_output_that_is_then_changed_in_place():
    model, totals = Toy(2, InPlace), []
    for target in ("none", {"selective": "all"}):
        apply_block_checkpointing(model, target)
        with FlopCounterMode(display=False) as counter:
            gradients(model, BATCH)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


def test_names_classes_and_optimizers_are_untouched():
    model, plain = Toy(2), Toy(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    apply_block_checkpointing(model, {"block": [0], "mlp": [1]})
    assert [(n, type(m)) for n, m in model.named_modules()] == [
        (n, type(m)) for n, m in plain.named_modules()
    ]
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    model.load_state_dict(plain.state_dict(), strict=True)
    assert inspect.signature(model.layers[0].forward) == inspect.signature(plain.layers[0].forward)
    apply_block_checkpointing(model, "none")
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in plain.modules()]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_policy_and_uses_its_own_weights(clone):
    model = Toy(2)
    expected = gradients(model, BATCH)
    apply_block_checkpointing(model, [1])
    twin = clone(model)
    nn.init.zeros_(model.layers[1].attn.proj.weight)
    assert_equal(gradients(twin, BATCH), expected)
    assert recomputed(twin, BATCH) == recomputed(model, BATCH) != set()
    apply_block_checkpointing(twin, "none")
    assert recomputed(twin, BATCH) == set() != recomputed(model, BATCH)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_dropped_model_is_freed_at_once(mode, backward, no_collector):
    model, batch = build("llama", use_cache=True)
    policy = apply_block_checkpointing(model, mode=mode)
    output = model(**batch)
    if backward:
        output.loss.backward()
    watched = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
    watched.append(weakref.ref(output.past_key_values))
    del model, output
    assert policy.modes and not any(reference() is not None for reference in watched)


def test_forwards_that_others_put_on_the_instance_are_kept():
    model, calls = Toy(1), []

    def wrap(label):
        inner = model.layers[0].forward
        model.layers[0].forward = lambda x: calls.append(label) or inner(x)

    wrap("inside")
    apply_block_checkpointing(model)
    wrap("outside")
    for target, expected in [("all", 2), ("none", 1), ("all", 2)]:
        apply_block_checkpointing(model, target)
        calls.clear()
        gradients(model, BATCH)
        assert (calls.count("outside"), calls.count("inside")) == (1, expected)


@pytest.mark.parametrize("mode", RECOMPUTING)
@pytest.mark.parametrize("target", ["all", "attention", [1]], ids=str)
def test_a_kv_cache_grows_once_and_its_prefix_is_attended_to(mode, target):
    model, batch = build("llama", use_cache=True)

    def two_chunks():
        model.zero_grad()
        cache = model(batch["input_ids"][:, :5]).past_key_values
        model(**batch, past_key_values=cache).loss.backward()
        assert [layer.keys.shape[-2] for layer in cache.layers] == [37] * 4
        return [p.grad for p in model.parameters()]

    expected = two_chunks()
    apply_block_checkpointing(model, target, mode=mode)
    assert_equal(two_chunks(), expected)


def test_a_cache_that_is_written_in_place_moves_on_once():
    from transformers import StaticCache

    model, batch = build("llama", use_cache=True)

    def step():
        cache = StaticCache(model.config, max_cache_len=64)
        return gradients(model, batch | {"past_key_values": cache}), int(cache.get_seq_length())

    expected = step()
    apply_block_checkpointing(model)
    assert_equal(step(), expected)


def test_generation_is_unchanged():
    model, batch = build("llama", use_cache=True)
    generate = partial(model.eval().generate, batch["input_ids"][:1], max_new_tokens=3)
    expected = generate()
    apply_block_checkpointing(model)
    assert torch.equal(generate(), expected)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.average = nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None)
        self.register_buffer("large", torch.ones(2**15))
        self.register_buffer("rebound", torch.ones(8))
        self.history = None
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.large.mul_(0.9)
        self.rebound = self.rebound + 1
        seen = x.detach()
        self.history = seen if self.history is None else torch.cat([self.history, seen])
        x = x * torch.rand(8, generator=self.generator)
        x = self.average(self.norm(self.proj(x)).tanh())
        return (x * self.large.mean() * self.rebound * self.history.sum()).sin()


@pytest.mark.parametrize("mode", RECOMPUTING)
def test_batchnorm_and_other_module_state_moves_once(mode):
    model = Toy(2, Stateful)
    plain = assert_trains_alike(model, BATCH, mode, steps=3)
    assert model.layers[0].norm.num_batches_tracked == 3
    assert_equal(model.layers[1].history, plain.layers[1].history)


class Dense(Layer):
    def forward(self, x, features):
        features.append(super().forward(x + sum(features)))
        return features[-1]


def test_a_list_that_blocks_append_to_is_recomputed_as_it_was():
    model, features = Toy(3, Dense), []
    torch.manual_seed(0)
    expected = torch.autograd.grad(model(BATCH["x"], []), model.parameters())
    apply_block_checkpointing(model)
    torch.manual_seed(0)
    assert_equal(torch.autograd.grad(model(BATCH["x"], features), model.parameters()), expected)
    assert len(features) == 3


def test_a_generator_argument_draws_the_same_again():
    class Noisy(Layer):
        def forward(self, x, generator):
            return super().forward(x * torch.rand(8, generator=generator))

    def step():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0)
        found = torch.autograd.grad(model(BATCH["x"], generator), model.parameters())
        return found, generator.get_state()

    model = Toy(2, Noisy)
    expected = step()
    apply_block_checkpointing(model)
    assert_equal(step(), expected)


def test_state_that_cannot_be_restored_is_an_error():
    class Scaling(Layer):
        def forward(self, x, state):
            return super().forward(x + state["total"].add_(1))

    model = Toy(1, Scaling)
    apply_block_checkpointing(model)
    loss = model(BATCH["x"], {"total": torch.ones(8, requires_grad=True).clone()})
    with pytest.raises(RuntimeError, match=r"Scaling\.forward changed a tensor"):
        loss.backward()


@pytest.mark.parametrize("mode", MODES)
def test_lora_gets_its_gradients_behind_frozen_inputs(mode):
    import peft

    model, batch = build("llama")
    config = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    assert_trains_alike(model, batch, mode)
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.second(self.first(x).add_(1).sin())


class Differentiating(Layer):
    def forward(self, x):
        y = self.attn(x)
        (slope,) = torch.autograd.grad(y.sum(), self.attn.proj.bias, create_graph=True)
        return self.mlp(y * slope)


@pytest.mark.parametrize("mode", RECOMPUTING)
@pytest.mark.parametrize("layer", [InPlace, Differentiating])
def test_unusual_blocks_get_the_same_gradients(layer, mode):
    assert_trains_alike(Toy(2, layer), {"x": torch.randn(2, 3, 8)}, mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_retained_graph_can_be_walked_twice(mode):
    model = Toy(2)
    apply_block_checkpointing(model, mode=mode)
    loss = model(**BATCH)
    first = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    assert_equal(torch.autograd.grad(loss, model.parameters()), first)


def test_keywords_that_checkpoint_has_too_reach_the_block():
    class Wordy(Layer):
        def forward(self, *, x, debug, use_reentrant):
            return super().forward(x) * debug * use_reentrant

    model = Toy(1, Wordy)
    apply_block_checkpointing(model)
    assert not model.layers[0](x=BATCH["x"], debug=1, use_reentrant=0).any()


def test_offloading_on_the_host_copies_nothing_and_still_notices_changes():
    model, x = Toy(1), torch.ones(4, 8)
    apply_block_checkpointing(model, mode="offload")
    loss = model(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_frees_gpu_memory_and_keeps_the_gradients(mode):
    model, batch = build("llama", attention_dropout=0.1)
    model, batch = model.cuda(), {key: value.cuda() for key, value in batch.items()}

    def held():
        output = model(**batch)
        return output and torch.cuda.memory_allocated()

    expected, before = gradients(model, batch), held()
    apply_block_checkpointing(model, mode=mode)
    assert held() < before
    torch.testing.assert_close(gradients(model, batch), expected)
