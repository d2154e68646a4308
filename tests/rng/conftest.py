import pytest

from paraminit.rng import native, rules


def forget_first_use():
    native.kernel.cache_clear()
    native._choose.cache_clear()
    rules.checked.clear()


@pytest.fixture
def first_use():
    """The test starts as a new process would, and leaves no choice of kernel behind."""
    forget_first_use()
    yield
    forget_first_use()


@pytest.fixture(scope="module", params=["auto", "torch"])
def either_kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMINIT_KERNEL", request.param)
        forget_first_use()
        yield request.param
    forget_first_use()
