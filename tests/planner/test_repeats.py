"""A trace that leaves equal blocks out gives the very events of a whole one."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from paraminit import Config
from paraminit.planner import estimator, repeats
from paraminit.recipe.layout import Plans
from tests.oracle import lazily
from tests.recipe import layouts

TOKENS = torch.zeros(2, 16, dtype=torch.long)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
DEPTH = 8


def blocks_left_out(build, config, inputs=BATCH):
    def timeline():
        planner = estimator.Estimator(lazily(build), Plans(), inputs, "adamw", "cuda", 1)
        return planner.step(Config.load(config)).timeline

    left_out, completed = [], repeats.EqualBlocks.completed

    def spy(self, events):
        events = completed(self, events)
        left_out.extend(self._copies)
        return events

    with mock.patch.object(repeats.EqualBlocks, "completed", spy):
        short = timeline()
    with mock.patch.object(estimator, "EqualBlocks", return_value=None):
        assert short == timeline()
    return len(left_out)


def deep(kind, **options):
    return lambda: layouts.causal(kind, num_hidden_layers=DEPTH, **options)


def t5():
    sizes = {"vocab_size": 101, "d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 6}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("build", "config", "count"),
    [
        (lambda: layouts.with_lora(deep("llama")()), {"checkpointing": True}, 4),
        (deep("gemma2", head_dim=8, sliding_window=4), {"sharding": {"param_dtype": "bf16"}}, 3),
        (deep("mixtral", intermediate_size=48), {"sharding": {"expert_parallel": 2}}, 4),
        (deep("llama", use_cache=True), {}, 0),
        pytest.param(t5, {}, 0, marks=pytest.mark.slow),  # its copies do not add up
    ],
)
@pytest.mark.quick_cases("config[12]")
def test_transformers_models(build, config, count):
    assert blocks_left_out(build, config) == count


class Block(nn.Sequential):
    def __init__(self, width, activation, trained):
        super().__init__(nn.Linear(8, width), activation(), nn.Linear(width, 8))
        self.requires_grad_(trained)


KINDS = st.tuples(st.sampled_from([8, 32]), st.sampled_from([nn.ReLU, nn.GELU]), st.booleans())


@settings(max_examples=25)
@given(
    runs=st.lists(
        st.tuples(st.lists(KINDS, min_size=1, max_size=2), st.integers(1, 5)), max_size=3
    ),
    target=st.sampled_from(["none", "all", "every-2", "first-3"]),
)
def test_any_runs_of_blocks(runs, target):
    kinds = [kind for pattern, count in runs for kind in pattern * count] + [(8, nn.ReLU, True)] * 2

    def build():
        return nn.Sequential(*(Block(*kind) for kind in kinds))

    blocks_left_out(build, {"checkpointing": {"target": target}}, torch.zeros(16, 8))


class Looped(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks = nn.ModuleList(Block(32, nn.GELU, True) for _ in range(DEPTH))
        self.between = between

    def forward(self, x):
        outputs = [x]
        for block in [*self.blocks] * (2 if self.between == "twice" else 1):
            x = x + block(x) if self.between == "residual" else block(x)
            outputs += [x] * (self.between == "collected")
        return torch.stack(outputs).sum() + x.sum()


@pytest.mark.parametrize("between", ["twice", "residual", "collected"])
def test_a_loop_that_does_more_than_hand_on_is_traced_whole(between):
    assert blocks_left_out(lambda: Looped(between), {}, torch.zeros(16, 8)) == 0


class Numbered(Block):
    def __init__(self, number, is_wide):
        super().__init__(32, nn.GELU, True)
        self.layer_idx, self.is_wide = number, is_wide

    def forward(self, x):
        return super().forward(x.repeat(4, 1))[:16] if self.is_wide(self) else super().forward(x)


@pytest.mark.parametrize(
    "is_wide",
    [
        lambda block: block.layer_idx == 4,
        lambda block: block.layer_idx != 4,
        lambda block: block.layer_idx in {3, 4},
        lambda block: block.layer_idx % 4 == 0,
        lambda block: "fffftfff"[getattr(block, "layer_idx", 0)] == "t",
        lambda block: f"{block.layer_idx}" == "4",
    ],
)
def test_blocks_that_branch_on_their_number_are_traced_whole(is_wide):
    def build():
        return nn.Sequential(*(Numbered(number, is_wide) for number in range(DEPTH)))

    assert blocks_left_out(build, {}, torch.zeros(16, 8)) == 0
