"""A seeded spread of the databases. `make databases` runs all of them."""

import random

import pytest
import torch

from paraminit import tape
from tests.databases.comparison import difference

ENTRIES, CASES_EACH = 60, 4


def test_a_spread_of_operators_and_modules_equals_plain_execution():
    from tests.databases.running import DATABASES, run  # importing them takes seconds

    differences = []
    counts = run(random.Random(0).sample(list(DATABASES), ENTRIES), differences.append, CASES_EACH)
    assert not differences
    assert counts["exact"] > ENTRIES * CASES_EACH * 0.8


@pytest.mark.parametrize(
    ("in_a_block", "found"),
    [
        (lambda: -torch.zeros(2, 2), "other values"),
        (lambda: torch.zeros(2, 2).T, "(1, 2)"),
        (lambda: torch.rand(2, 2).zero_(), "generator"),
        (lambda: torch.zeros(2, 2)[2], "IndexError"),
    ],
)
def test_the_comparison_finds_a_difference(in_a_block, found):
    assert found in difference(lambda: in_a_block() if tape.is_recording() else torch.zeros(2, 2))
