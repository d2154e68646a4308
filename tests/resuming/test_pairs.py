"""A spread of engines, formats and precisions. `make test-resuming-loops` runs every pair."""

import pytest

from tests.ranks import run_ranks
from tests.resuming.jobs import Run
from tests.resuming.pairs import Pair, on_gpus, run_pairs

ON_THE_CPU = [
    Pair(Run("zero3", "bf16"), "stock", Run("fsdp2", "bf16")),
    Pair(Run("zero3", "bf16"), "ours", Run("zero1", "bf16")),
    Pair(Run("zero2", "bf16", lora=True), "stock", Run("ddp", "bf16", lora=True)),
    Pair(Run("zero2", "bf16", lora=True), "ours", Run("zero3", "bf16", lora=True)),
    Pair(Run("zero0", "bf16"), "stock", Run("zero2-offload", "bf16")),
    Pair(Run("fsdp2"), "stock", Run("zero0", "bf16")),
    Pair(Run("fsdp2"), "sharded", Run("zero3-offload")),
    Pair(Run("fsdp2-tp"), "ours", Run("zero2")),
    Pair(Run("ddp"), "stock", Run("zero3")),
]
ON_GPUS = [
    Pair(Run("fsdp1"), "stock", Run("fsdp2")),
    Pair(Run("fsdp1"), "ours", Run("fsdp1-flat")),
    Pair(Run("fsdp1-flat"), "sharded", Run("ddp")),
    Pair(Run("fsdp1-flat"), "ours", Run("fsdp1")),
]


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return run_pairs(ON_THE_CPU, tmp_path_factory.mktemp("cpu"), run_ranks)


@pytest.fixture(scope="module")
def with_gpus(tmp_path_factory):
    return run_pairs(ON_GPUS, tmp_path_factory.mktemp("gpus"), on_gpus)


@pytest.mark.parametrize("pair", ON_THE_CPU, ids=str)
def test_the_state_is_bit_equal_and_training_goes_on(pair, on_the_cpu):
    assert on_the_cpu[pair] is None, on_the_cpu[pair]


@pytest.mark.parametrize("pair", ON_GPUS, ids=str)
def test_the_same_holds_on_gpus(pair, with_gpus):
    assert with_gpus[pair] is None, with_gpus[pair]
