import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paraminit import apply_block_checkpointing, checkpoint_policy
from paraminit.recompute.apply import choose_policy
from paraminit.recompute.numbers import numbers_in
from tests.recompute.models import Attention, FeedForward, Layer, Toy, build, recomputed

BATCH = {"x": torch.ones(2, 8)}
ALL = range(8)


def leaves(model, names):
    return {
        leaf
        for name in names
        for leaf, module in model.get_submodule(name).named_modules(prefix=name)
        if not list(module.children())
    }


def parts(part, numbers=ALL):
    return [f"layers.{number}.{part}" for number in numbers]


def whole(*numbers):
    return [f"layers.{number}" for number in numbers]


ROWS = [
    *[(target, whole(*ALL)) for target in (None, [], "all", True, "block", Layer, "Layer")],
    *[(target, whole(*ALL)) for target in ("first-99", "range-0-99", "last-99", "middle-99", 99)],
    *[(target, []) for target in ({}, 0, "0", "none", False, "last-0", {"Layer": []})],
    *[(target, whole(0, 1, 2)) for target in (3, "3", "first-3", " First-3 ", range(3))],
    ([3], whole(3)),
    ("last-2", whole(6, 7)),
    ("middle-4", whole(1, 2, 3, 4)),
    ("range-2-5", whole(2, 3, 4)),
    ("every-3", whole(0, 3, 6)),
    ("first-2, last-1", whole(0, 1, 7)),
    ([0, "last-2"], whole(0, 6, 7)),
    ([0, "first-2, last-1"], whole(0, 1, 7)),
    *[(target, parts("attn")) for target in (Attention, "grouped_query_attention", "ATTENTION")],
    ([Attention, "FeedForward"], parts("attn") + parts("mlp")),
    ("attention, mlp", parts("attn") + parts("mlp")),
    ({"Layer": [1], "attention": "first-1, last-1"}, whole(1) + parts("attn", [0, 7])),
    ({FeedForward: 2, "attention": [1]}, parts("mlp", [0, 1]) + parts("attn", [1])),
    ({"layers": "last-1"}, whole(7)),
    (["layers.2", "layers.4.mlp"], [*whole(2), "layers.4.mlp"]),
    (lambda module, number, last: number == last - 1, whole(6)),
    (lambda module, number, _: number < 2 and type(module) is FeedForward, parts("mlp", [0, 1])),
    ({"full": 1, "selective": {"mlp": [4]}, "offload": "last-2"}, [*whole(0), "layers.4.mlp"]),
]


@pytest.mark.parametrize(("target", "expected"), ROWS)
def test_a_target_recomputes_what_it_names_and_replaces_the_last(target, expected):
    model = Toy()
    apply_block_checkpointing(model, {"attention": "every-2"})
    policy = apply_block_checkpointing(model, target)
    assert recomputed(model, BATCH) == leaves(model, expected)
    assert choose_policy(Toy(), json.loads(json.dumps(policy.target))) == policy


def test_the_norm_role_recomputes_norms(monkeypatch):
    model, calls = Toy(2), []
    assert list(apply_block_checkpointing(model, "norm").modes) == parts("norm", [0, 1])
    loss, forward = model(**BATCH), nn.functional.layer_norm
    monkeypatch.setattr(nn.functional, "layer_norm", lambda *a: calls.append(1) or forward(*a))
    loss.backward()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            {"Layer": [1], "attention": "first-2"},
            r"block 1.* Layer \(layers.1\).*GroupedQueryAttention \(layers.1.attn\)",
        ),
        ([0, "mlp"], "block 0"),
        ([8], "Block 8 is out of range.* 0 to 7"),
        ([-1], "out of range"),
        ({"mlp": [8]}, "out of range"),
        (-2, "last-2"),
        ("range-5-2", "reversed"),
        ("frist-2", "Did you mean 'first-2'"),
        ({"mlp": "lsat-1"}, "Did you mean 'last-1'"),
        ({"selectiv": 2}, "Did you mean 'selective'"),
        *[(text, "is not one of") for text in ("every-0", "first", "first--1", "range-2")],
        ("first-1.5", "is not one of"),
        ("", "not a class"),
        ("1, 3", "could mean block 1 or the first 1"),
        ("FeedFoward", "Did you mean 'FeedForward'.*classes are: .*GroupedQueryAttention"),
        (nn.Conv1d, "classes are"),
        ("Bilinear", "No block holds"),
        ("layers.2.atn", "Did you mean 'layers.2.attn'"),
        (".layers", "never called"),
        ({"full": 2, "selective": [1]}, "layers.1 two modes"),
    ],
    ids=str,
)
def test_a_bad_target_is_refused_and_changes_nothing(target, message):
    model = Toy()
    apply_block_checkpointing(model, [5])
    with pytest.raises(ValueError, match=message):
        apply_block_checkpointing(model, target)
    assert recomputed(model, BATCH) == leaves(model, whole(5))


@pytest.mark.parametrize("target", [1.5, [None], [True], {3: "all"}, Layer()], ids=type)
def test_a_target_of_another_type_is_refused(target):
    with pytest.raises(TypeError, match="target"):
        apply_block_checkpointing(Toy(), target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "selectve"}, "Did you mean 'selective'"),
        ({"budget": "1GiB"}, "needs example_inputs"),
        ({"budget": "lots", "example_inputs": BATCH}, "not a size"),
        ({"budget": 1, "target": "all", "example_inputs": BATCH}, "chooses the blocks"),
        ({"offload": True}, "goes with a budget"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        apply_block_checkpointing(Toy(), **options)


def test_a_model_without_blocks_is_told_to_name_them():
    with pytest.raises(ValueError, match="no repeated blocks"):
        apply_block_checkpointing(Attention())
    assert apply_block_checkpointing(Attention(), "none").target == {}


def test_choosing_a_policy_leaves_the_model_alone():
    model = Toy()
    assert len(choose_policy(model, "all").modes) == 8
    assert recomputed(model, BATCH) == set()


def test_a_target_applies_to_each_stack_or_to_the_chosen_one():
    model, batch = build("t5")

    def blocks(*args, **kwargs):
        apply_block_checkpointing(model, *args, **kwargs)
        return {".".join(name.split(".")[:3]) for name in recomputed(model, batch)}

    assert blocks("last-1") == {"encoder.block.2", "decoder.block.1"}
    assert blocks([2]) == {"encoder.block.2"}
    assert blocks("last-1", blocks="decoder") == {"decoder.block.1"}
    assert blocks({"encoder.block": 1, "decoder.block": [1]}) == {
        "encoder.block.0",
        "decoder.block.1",
    }
    with pytest.raises(ValueError, match="0 to 1"):
        blocks({"decoder.block": [2]})


def test_llama_classes_are_named_as_in_its_source():
    model, _ = build("llama")
    target = {"LlamaDecoderLayer": [1], "LlamaAttention": "first-1, last-1"}
    assert str(apply_block_checkpointing(model, target)).splitlines() == [
        "model.layers.0  self_attn: full",
        "model.layers.1  full",
        "model.layers.2  -",
        "model.layers.3  self_attn: full",
    ]


def test_a_result_can_be_passed_back_without_its_blocks():
    model = nn.Sequential(Attention(), FeedForward(), FeedForward())
    policy = apply_block_checkpointing(model, mode="selective", blocks=Attention)
    assert policy.target == {"selective": [".0"]}
    assert apply_block_checkpointing(model, policy).modes == {"0": "selective"}


def test_torchs_own_function_takes_the_same_selection():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        apply_activation_checkpointing,
    )

    model = Toy()
    check_fn = checkpoint_policy(model, {"block": [1], "mlp": "last-1"})
    apply_activation_checkpointing(model, check_fn=check_fn)
    names = {name.replace("._checkpoint_wrapped_module", "") for name in recomputed(model, BATCH)}
    assert names == leaves(Toy(), ["layers.1", "layers.7.mlp"])


@given(st.sampled_from(["first", "last", "middle"]), st.integers(0, 40), st.integers(1, 30))
def test_a_count_picks_that_many_blocks_or_all(word, count, size):
    numbers = numbers_in(f"{word}-{count}", size)
    assert len(numbers) == min(count, size)
    assert set(numbers) <= set(range(size))
