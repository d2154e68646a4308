"""A recomputation sees the state that the forward pass saw, and leaves no trace in it."""

import collections
import copy
import random
from types import SimpleNamespace

import diffusers
import numpy as np
import peft
import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from paraminit import apply_block_checkpointing
from paraminit.recompute.state import SMALL
from tests.oracle import llama, plainly
from tests.recompute.models import assert_equal

X, IDS = torch.linspace(-1, 1, 32).view(4, 8), torch.arange(3, 15)[None]
HOLDERS = {
    "buffer": lambda m, t: m.register_buffer("state", t),
    "attribute": lambda m, t: setattr(m, "state", t),
    "frozen parameter": lambda m, t: setattr(m, "state", nn.Parameter(t, requires_grad=False)),
    "parameter": lambda m, t: setattr(m, "state", nn.Parameter(t)),
    "list": lambda m, t: setattr(m, "state", [t]),
}
WRITES = {
    "directly": lambda state, step: state.mul_(0.9).add_(step),
    "through data": lambda state, step: state.data.mul_(0.9).add_(step),
    "one row through data": lambda state, step: state.data.view(-1, 8)[-1].data.add_(step),
    "by assigning data": lambda state, step: setattr(state, "data", state.data * 0.9 + step),
}


class Averaging(nn.Module):
    def __init__(self, holder, write, numel, every=1):
        super().__init__()
        self.linear, self.write, self.every, self.calls = nn.Linear(8, 8), write, every, 0
        HOLDERS[holder](self, torch.randn(numel // 8, 8))

    def forward(self, x):
        state = self.state[0] if isinstance(self.state, list) else self.state
        hidden, self.calls = self.linear(x), self.calls + 1
        with torch.no_grad():
            if self.calls % self.every == 0:
                WRITES[self.write](state, hidden.mean(0))
        return (hidden * state.sum(0) / len(state)).tanh()


def outcome(model, step, steps=3):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    for _ in range(steps):
        step(model).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert gradients
    return gradients, model.state_dict(), random.random(), np.random.rand()


def assert_alike(model, step=lambda model: model(X).square().sum(), **options):
    plain = copy.deepcopy(model)
    apply_block_checkpointing(model, **options)
    assert_equal(outcome(model, step), outcome(plain, step))
    return plain


@pytest.mark.parametrize("numel", [SMALL, SMALL + 8])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_state_that_forward_updates_moves_once(holder, write, numel):
    model = nn.Sequential(Averaging(holder, write, numel), Averaging(holder, write, numel))
    plain = assert_alike(model, blocks=Averaging)
    assert_equal(model[1].state, plain[1].state)
    assert model[1].calls == 3


def test_a_parameter_that_is_first_written_late_is_restored_or_named():
    assert_alike(nn.Sequential(Averaging("parameter", "through data", 64, 2)), blocks=Averaging)
    model = nn.Sequential(Averaging("frozen parameter", "directly", 64, 2))
    with pytest.raises(RuntimeError, match=r"Averaging\.state was changed in place by a forward"):
        assert_alike(model, blocks=Averaging)


def test_two_passes_before_one_backward_each_see_their_own_state():
    model = nn.Sequential(Averaging("buffer", "directly", SMALL + 8))
    assert_alike(model, lambda model: model(X).sum() + model(X * 2).sum(), blocks=Averaging)


def test_a_weight_that_changes_before_backward_is_named():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    apply_block_checkpointing(model, blocks="0")
    loss = model(X).sum()
    nn.init.zeros_(model[0][0].bias)
    with pytest.raises(RuntimeError, match=r"0\.bias was changed in place between"):
        loss.backward()


class Pythonic(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.LazyLinear(8, bias=False), nn.Dropout()
        self.seen, self.options = [], {"scales": [1.0]}
        self.linear(X)

    def forward(self, x):
        self.seen.append(random.random() + np.random.rand())
        return self.dropout(self.linear(x) * sum(self.seen) * self.options["scales"][0]).tanh()


def test_lists_modes_and_other_generators_are_restored():
    def step(model):
        loss = model.train()(X).sum()
        model.eval()[0].options["scales"][0] += 1
        return loss

    model = nn.Sequential(Pythonic())
    assert assert_alike(model, step, blocks=Pythonic)[0].seen == model[0].seen
    assert not model[0].dropout.training


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.deep = {"a": {"b": [{"count": 0}]}, "objects": [SimpleNamespace(count=0)]}
        self.deep["itself"] = self.deep

    def forward(self, x):
        self.deep["a"]["b"][0]["count"] += 1
        self.deep["objects"][0].count += 2
        count = self.deep["a"]["b"][0]["count"] + self.deep["objects"][0].count
        return (self.linear(x) * count).tanh()


def test_nested_containers_and_the_objects_in_them_are_restored():
    model = nn.Sequential(Counting())
    assert_alike(model, blocks=Counting)
    assert model[0].deep["a"]["b"][0]["count"] == 3 and model[0].deep["objects"][0].count == 6


class Locked(collections.OrderedDict):
    def clear(self):
        raise TypeError


@pytest.mark.parametrize(
    "hold",
    [
        collections.Counter,
        collections.UserDict,
        Locked,
        lambda counts: collections.namedtuple("Pair", "a b")(counts, 1),
        lambda counts: collections.UserList([counts]),
    ],
)
def test_subclasses_of_containers_are_restored(hold):
    class Block(nn.Linear):
        def forward(self, x):
            counts = self.state if hasattr(self.state, "keys") else self.state[0]
            counts["n"] += 1
            return (super().forward(x) * counts["n"]).tanh()

    model = nn.Sequential(Block(8, 8))
    model[0].state = hold({"n": 0})
    assert_alike(model, blocks=Block)


class Ring(list):
    def __init__(self):
        super().__init__([1.0, 2.0, 3.0])
        self.position = 0


class Slotted(list):
    __slots__ = ("position", "unset")

    def __init__(self):
        super().__init__([1.0, 2.0, 3.0])
        self.position = 0


class OwnAttributes(dict):
    def __init__(self):
        self.__dict__ = self


class Logged(list):
    def __init__(self):
        self.log = []


class Pair(tuple):
    pass


class Rope(collections.namedtuple("Rope", "cos sin")):
    scale = 1.0


def scaled_rope():
    rope = Rope(1.0, 0.0)
    rope.scale = 2.0
    return rope


def double(rope):
    rope.scale *= 2
    return rope.scale


def turn(ring):
    ring.position = (ring.position + 1) % 3
    return ring[ring.position]


def count(counts):
    counts["n"] = counts.get("n", 0) + 1
    return counts["n"]


def count_by_default(counts):
    counts[len(counts)] += 1
    return len(counts)


def count_and_read_attribute(counts):
    count(counts)
    return counts.n


def push(items):
    items.append(len(items) + 1)
    return sum(items)


CONTAINERS = {
    "items": (Ring, push),
    "attributes": (Ring, turn),
    "slots": (Slotted, turn),
    "a list in an attribute": (Logged, lambda items: push(items.log)),
    "a list in a tuple": (lambda: Pair(([], 1)), lambda pair: push(pair[0])),
    "a list in a result of torch": (lambda: torch.return_types.max(([], 1)), lambda r: push(r[0])),
    "attributes of a namedtuple": (scaled_rope, double),
    "Counter": (collections.Counter, count),
    "ChainMap": (collections.ChainMap, count),
    "defaultdict": (lambda: collections.defaultdict(int), count_by_default),
    "deque": (lambda: collections.deque(maxlen=1), push),
    "its own attributes": (OwnAttributes, count_and_read_attribute),
    "ModelOutput": (lambda: BaseModelOutput(last_hidden_state=X), count_and_read_attribute),
}


@pytest.mark.parametrize(
    ("kind", "is_argument"),
    [(kind, True) for kind in CONTAINERS]
    + [(kind, False) for kind in CONTAINERS if kind != "slots"],
)
def test_a_container_that_a_block_changes_is_changed_once(kind, is_argument):
    make, change = CONTAINERS[kind]

    class Block(nn.Linear):
        def forward(self, x, state):
            return (super().forward(x) * change(self.state if state is None else state)).tanh()

    def run(is_checkpointed):
        torch.manual_seed(0)
        model, state = nn.Sequential(Block(8, 8), Block(8, 8)), make()
        model[0].state = model[1].state = None if is_argument else state
        if is_checkpointed:
            apply_block_checkpointing(model, "all", blocks=Block)
        argument = state if is_argument else None
        model[1](model[0](X, argument), argument).sum().backward()
        return model[0].weight.grad, change(state)

    (expected, next_value), (actual, actual_next) = run(False), run(True)
    assert torch.equal(actual, expected) and actual_next == next_value


class Scaled(nn.Linear):
    def __init__(self, scale_of):
        super().__init__(8, 8)
        self.scale_of = scale_of

    def forward(self, x, state):
        return (super().forward(x) * self.scale_of(state)).tanh()


@pytest.mark.parametrize("make", [Pair, torch.Size])
def test_a_tuple_with_nothing_to_copy_is_the_same_object_in_the_recomputation(make):
    state = make([1, 2])
    model = nn.Sequential(Scaled(lambda given: 2.0 if given is state else 1.0))
    assert_alike(model, lambda model: model[0](X, state).sum(), blocks=Scaled)


def test_a_recomputation_does_not_disturb_a_loop_over_its_argument():
    def step(model):
        outputs = BaseModelOutput(last_hidden_state=X, hidden_states=X * 2, attentions=X * 3)
        for name in outputs:
            model[0](outputs[name], outputs).sum().backward()
        return model[0](X, outputs).sum()

    assert_alike(nn.Sequential(Scaled(len)), step, blocks=Scaled)


@pytest.mark.parametrize("kind", [tuple, Pair, torch.return_types.max])
def test_a_write_to_a_tensor_in_any_tuple_is_named(kind):
    model = nn.Sequential(Scaled(lambda pair: pair[0].add_(1).clone()))
    apply_block_checkpointing(model, blocks=Scaled)
    loss = model[0](X, kind((torch.ones(8), 1))).sum()
    with pytest.raises(RuntimeError, match=r"changed a tensor of shape \(8,\) inside one of"):
        loss.backward()


def test_the_statistics_of_a_wide_batch_norm_move_once():
    block = nn.Sequential(nn.Linear(8, SMALL + 1), nn.BatchNorm1d(SMALL + 1), nn.Tanh())
    assert_alike(nn.Sequential(block), blocks="0")


def test_a_functional_call_is_recomputed_with_its_own_weights():
    def step(model):
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, doubled, IDS).logits.square().sum()

    assert_alike(plainly(llama), step)


def with_lora(model, name="default", **options):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config, name)


@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize("train_both", [False, True])
def test_each_pass_is_recomputed_with_its_own_adapter(train_both, mode):
    def step(model):
        loss = 0
        for name in ("first", "second"):
            model.set_adapter(name)
            for key, parameter in model.named_parameters() if train_both else ():
                parameter.requires_grad_("lora_" in key)
            loss = loss + model(IDS, labels=IDS, use_cache=False).loss
        return loss

    model = with_lora(plainly(llama), "first")
    model.add_adapter("second", model.peft_config["first"])
    assert_alike(model, step, mode=mode)


def test_activated_lora_is_recomputed_with_its_hooks():
    model = with_lora(plainly(llama), task_type="CAUSAL_LM", alora_invocation_tokens=[6, 7])
    assert_alike(model, lambda model: model(input_ids=IDS, labels=IDS, use_cache=False).loss)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_diffusers_lora_scale_is_restored():
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 4, "cross_attention_dim": 8}
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D",) * 2,
        "up_block_types": ("UpBlock2D",) * 2,
    }
    model = diffusers.UNet2DConditionModel(
        **sizes, **blocks, attention_head_dim=2, layers_per_block=1
    )
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    inputs = torch.randn(1, 4, 4, 4), 1, torch.randn(1, 2, 8)

    def step(model):
        return model(*inputs, cross_attention_kwargs={"scale": 0.5}).sample.square().sum()

    assert_alike(model, step, blocks="BasicTransformerBlock")
