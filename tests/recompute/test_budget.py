import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paraminit import InitContext, apply_block_checkpointing, is_lazy, materialize
from paraminit.recompute import search
from paraminit.recompute.apply import choose_policy
from paraminit.recompute.costs import Cost, Costs, Option
from paraminit.simulate.meter import Meter
from tests.recompute.models import (
    Layer,
    Toy,
    allocated_by_forward,
    build,
    gradients,
    loss_of,
    recomputed,
)

BATCH = {"x": torch.ones(512, 8)}


def flops_of_a_step(model, batch):
    with FlopCounterMode(display=False) as counter:
        gradients(model, batch)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "kind", ["llama", "vit", *(pytest.param(k, marks=pytest.mark.slow) for k in ("t5", "unet"))]
)
@pytest.mark.quick_cases("vit")
def test_five_budgets_are_met_as_predicted_and_cheaper_than_first_n(kind):
    model, batch = build(kind)
    first_n = []
    for count in range(5):
        apply_block_checkpointing(model, count)
        first_n.append((allocated_by_forward(model, batch), flops_of_a_step(model, batch)))
    most, least = first_n[0][0], first_n[-1][0]
    for share in (0.02, 0.25, 0.5, 0.75, 1.02):
        budget = int(least + share * (most - least))
        policy = apply_block_checkpointing(model, budget=budget, example_inputs=batch)
        measured = allocated_by_forward(model, batch)
        assert measured <= budget
        assert measured == pytest.approx(policy.activation_bytes, rel=0.01)
        assert flops_of_a_step(model, batch) <= min(f for size, f in first_n if size <= budget)
    assert policy.target == {}


def test_the_choice_is_the_best_of_all_that_fit():
    model = Toy(3)
    everything = []
    for modes in itertools.product([None, "selective", "full"], repeat=3):
        apply_block_checkpointing(model, [{m: [i]} for i, m in enumerate(modes) if m] or "none")
        everything.append((allocated_by_forward(model, BATCH), flops_of_a_step(model, BATCH)))
    for size in sorted({size for size, _ in everything})[::2]:
        policy = apply_block_checkpointing(model, budget=size + 100, example_inputs=BATCH)
        best = min(flops for other, flops in everything if other <= size + 100)
        assert flops_of_a_step(model, BATCH) == best == everything[0][1] + policy.recomputed_flops


@pytest.mark.parametrize("variant", ["autocast", "cache", "lora", "fp8"])
def test_the_prediction_follows_how_the_model_is_trained(variant):
    import peft

    from paraminit import apply_layerwise_upcasting

    model, batch = build("llama", use_cache=variant == "cache")
    if variant in ("lora", "fp8"):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    if variant == "fp8":
        apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
    autocast = variant == "autocast"
    budget = allocated_by_forward(model, batch, autocast) // 2
    with torch.autocast("cpu", enabled=autocast):
        policy = apply_block_checkpointing(model, budget=budget, example_inputs=batch)
    measured = allocated_by_forward(model, batch, autocast)
    assert 0.7 * budget < measured <= budget
    assert measured == pytest.approx(policy.activation_bytes, rel=0.01)


def test_a_mixture_of_experts_with_grouped_matmuls_is_measured():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "head_dim": 2}
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, **sizes))
    _, batch = build("llama")
    policy = apply_block_checkpointing(model, mode="selective", example_inputs=batch)
    assert allocated_by_forward(model, batch) == pytest.approx(policy.activation_bytes, rel=0.01)


def test_the_peak_is_that_of_a_real_step():
    model, batch = build("vit")
    policy = apply_block_checkpointing(model, "all", example_inputs=batch)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with Meter(torch.device("cpu")) as meter:
        loss_of(model(**batch)).backward()
    assert policy.peak_bytes == pytest.approx(meter.peak, rel=0.05)
    assert policy.peak_bytes > 2 * policy.activation_bytes
    assert "at their peak" in str(policy)


def test_an_impossible_budget_states_the_least_possible():
    model = Toy(3)
    with pytest.raises(ValueError, match=r"cannot fit a budget of 1\.00 KiB") as error:
        apply_block_checkpointing(model, budget="1KiB", example_inputs=BATCH)
    assert recomputed(model, BATCH) == set()
    least = int(re.search(r"\((\d+) bytes\)", str(error.value))[1])
    with pytest.raises(ValueError, match="cannot fit"):
        apply_block_checkpointing(model, budget=least - 1, example_inputs=BATCH)
    apply_block_checkpointing(model, budget=least, example_inputs=BATCH)
    assert allocated_by_forward(model, BATCH) == least


def test_a_budget_offloads_only_if_asked_to_and_only_off_a_device():
    def choose(device, **options):
        with torch.device(device):
            model, x = Toy(4), torch.ones(512, 8)
        budget = choose_policy(model, "none", example_inputs=x).activation_bytes * 0.6
        policy = choose_policy(model, budget=int(budget), example_inputs=x, **options)
        assert policy.activation_bytes <= budget
        return policy.target

    assert "offload" not in choose("meta")
    assert "offload" not in choose("cpu", offload=True)
    assert choose("meta", offload=True) == {"offload": ["layers.0", "layers.1"]}


def test_values_and_seeds_do_not_change_the_answer():
    model, batch = build("llama")
    policies = []
    for padding in (0, 9):
        torch.manual_seed(padding)
        mask = (torch.arange(32) >= padding).expand(4, 32)
        inputs = batch | {"attention_mask": mask}
        policies.append(choose_policy(model, budget="1MB", example_inputs=inputs))
        assert allocated_by_forward(model, inputs) > 10**6
        apply_block_checkpointing(model, policies[-1])
        assert allocated_by_forward(model, inputs) <= policies[-1].activation_bytes + 1000
        apply_block_checkpointing(model, "none")
    assert policies[0] == policies[1]


def random_costs(blocks):
    options = [
        {
            mode: Option(set(held), cost=Cost(flops))
            for mode, (held, flops) in zip((None, "selective", "full"), block, strict=True)
        }
        for block in blocks
    ]
    return Costs([3, 5, 8, 13, 21, 34, 55, 89], {0}, options)


OPTION = st.tuples(st.sets(st.integers(0, 7), max_size=3), st.integers(0, 9))


@given(st.lists(st.tuples(OPTION, OPTION, OPTION), min_size=1, max_size=4))
def test_the_search_agrees_with_trying_everything(blocks):
    costs, allowed = random_costs(blocks), [None, "selective", "full"]
    found = search.best_candidates(costs, allowed)
    assert all(search.evaluate(costs, choice.modes) == choice for choice in found)
    for modes in itertools.product(allowed, repeat=len(blocks)):
        other = search.evaluate(costs, modes)
        assert any(choice.bytes <= other.bytes and choice.cost <= other.cost for choice in found)


def test_a_search_too_large_to_finish_stays_close_to_the_best():
    sizes = [2**power for power in range(24)]
    options = [{None: Option({i}), "full": Option(cost=Cost(size))} for i, size in enumerate(sizes)]
    found = search.best_candidates(Costs(sizes, set(), options), [None, "full"])
    assert (found[0].bytes, found[-1].cost.flops) == (0, 0)
    assert max(b.bytes - a.bytes for a, b in itertools.pairwise(found)) < 0.01 * sum(sizes)


def test_a_model_that_routes_by_value_is_told_to_use_a_target():
    class Routed(Layer):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    with pytest.raises(ValueError, match=r"depends on the values.*nonzero.*with a target"):
        apply_block_checkpointing(Toy(2, Routed), budget="1MB", example_inputs=BATCH)


def test_integer_inputs_are_read_if_the_model_needs_them():
    class Cut(Layer):
        def forward(self, x, length):
            return super().forward(x[: int(length)])

    model, length = Toy(2, Cut), torch.tensor(100)
    policy = choose_policy(model, "none", example_inputs=(BATCH["x"], length))
    whole = choose_policy(Toy(2), "none", example_inputs=torch.ones(100, 8))
    assert policy.activation_bytes == whole.activation_bytes


def test_a_block_that_is_called_several_times_counts_each_time():
    model = Toy(2)
    model.layers = nn.ModuleList([*model.layers] * 3)
    budget = allocated_by_forward(model, BATCH) * 2 // 3
    policy = apply_block_checkpointing(model, budget=budget, example_inputs=BATCH)
    assert allocated_by_forward(model, BATCH) == policy.activation_bytes <= budget


def lazy_llama(layers, **sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    with InitContext(lazy=True, dtype=torch.bfloat16):
        return LlamaForCausalLM(config)


def test_a_policy_chosen_for_a_lazy_model_holds_once_it_is_real():
    model = lazy_llama(3, hidden_size=64, intermediate_size=96, vocab_size=64, head_dim=2)
    _, batch = build("llama")
    policy = apply_block_checkpointing(model, budget="600KB", example_inputs=batch)
    assert is_lazy(model) and policy.modes
    materialize(model)
    assert allocated_by_forward(model, batch) == pytest.approx(policy.activation_bytes, rel=0.01)


@pytest.mark.parametrize("layers", [4, pytest.param(80, marks=pytest.mark.slow)])
def test_a_lazy_llama_70b_is_fitted_without_memory(layers):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    model = lazy_llama(layers, num_attention_heads=64, num_key_value_heads=8, **sizes)
    tokens = torch.zeros(1, 8192, dtype=torch.long)
    budget = (6 + layers) * 2**30
    batch = {"input_ids": tokens, "labels": tokens}
    policy = apply_block_checkpointing(model, budget=budget, example_inputs=batch)
    assert budget - 1.5 * 2**30 < policy.activation_bytes <= budget
    assert all(map(is_lazy, model.parameters()))
