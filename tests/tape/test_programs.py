import pytest

from tests.tape.programs import check

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_any_region_of_a_random_program_equals_plain_execution(first):
    for seed in range(first, first + 100):
        check(seed)


@pytest.mark.parametrize("first", range(600, 800, 100))
def test_programs_give_the_same_in_tiny_chunks_on_threads(first):
    for seed in range(first, first + 100):
        check(seed, squeezed=True)
