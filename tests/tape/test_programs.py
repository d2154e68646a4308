import pytest
import torch

from paraminit import verify
from tests.oracle import module
from tests.tape.programs import check

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_any_region_of_a_random_program_equals_plain_execution(first):
    for seed in range(first, first + 100):
        check(seed)


@pytest.mark.parametrize("first", range(600, 800, 100))
@pytest.mark.quick_cases("700")
def test_programs_give_the_same_in_tiny_chunks_on_threads(first):
    for seed in range(first, first + 100):
        check(seed, squeezed=True)


def defaults_that_a_schema_gives_as_integers(self):
    self.values = torch.randint(9, (5,)) + torch.randperm(5) + torch.tril_indices(3, 2)[0]


def one_tensor_as_input_and_output(self):
    self.values = values = torch.rand(33)
    torch.cumsum(values, 0, out=values)
    values.addcmul_(values, values)


def scaled_operands_that_are_broadcast_or_constant(self):
    for width in range(1, 40):
        rows = torch.randn(9, width).add_(torch.randn(9, 1), alpha=0.3)
        same = torch.randn(9, 1).expand(9, width).contiguous()
        self.register_buffer(f"rows{width}", torch.cat([rows, rows.sub(same, alpha=0.3)], 1))


@pytest.mark.parametrize(
    "constructor",
    [
        defaults_that_a_schema_gives_as_integers,
        one_tensor_as_input_and_output,
        scaled_operands_that_are_broadcast_or_constant,
    ],
)
def test_what_long_runs_found(constructor):
    assert verify(module(constructor)).difference is None
