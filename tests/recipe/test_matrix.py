import pytest
import torch

from tests.ranks import run_ranks
from tests.recipe import matrix
from tests.recipe.matrix import LEVELS, Case

CASES = matrix.covering_cases()
MODES = {
    "none": [],
    "full": ["full"] * 2,
    "selective": ["selective"] * 2,
    "mixed": ["offload", "full"],
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("matrix") / "weights.pt"
    matrix.save_weights(path)
    return path


def assert_like_one_process(case, results, weights):
    expected_losses, expected_weights = matrix.train_plainly(case, weights)
    for losses, trained, applied in (result[case] for result in results):
        named = f"{case}: {{}}".format
        torch.testing.assert_close(losses, expected_losses, atol=1e-5, rtol=1e-5, msg=named)
        torch.testing.assert_close(trained, expected_weights, atol=1e-5, rtol=1e-4, msg=named)
        assert applied == {
            "modes": MODES[case.checkpointing],
            "stored": case.storage != "none",
            "low": case.norms in ("low", "both"),
            "fast": case.norms in ("fast", "both"),
            "compiled": case.compile != "eager",
        }, case


def test_the_cases_cover_every_pair_that_is_not_refused():
    covered = set().union(*map(matrix.pairs_in, CASES))
    sizes = [len(levels) for levels in LEVELS]
    pairs = (sum(sizes) ** 2 - sum(size**2 for size in sizes)) // 2
    assert len(covered) == pairs - len(matrix.STORAGE) - 1


@pytest.mark.parametrize(
    "cases",
    [CASES[::4], pytest.param([c for c in CASES if c not in CASES[::4]], marks=pytest.mark.slow)],
    ids=["quarter", "rest"],
)
def test_ranks_train_as_one_process_does(cases, weights):
    results = run_ranks(2, matrix.train_all, cases, weights, timeout=900)
    for case in cases:
        assert_like_one_process(case, results, weights)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp2", "fsdp1", "ddp", "zero2"])
def test_inductor_trains_as_one_process_does(engine, weights):
    case = Case(
        engine, "loaded", "full", "none" if engine == "fsdp1" else "e4m3", "both", "inductor"
    )
    results = run_ranks(2, matrix.train_all, [case], weights, timeout=900)
    assert_like_one_process(case, results, weights)
