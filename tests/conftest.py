import functools
import gc
import inspect
import re

import pytest
from hypothesis import HealthCheck, settings

from tests.gpu import run_on_gpus

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the imported libraries


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `quick_cases(pattern)` test, the cases whose ids do not match are slow."""
    for item in items:
        marker = item.get_closest_marker("quick_cases")
        if marker and not re.search(marker.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The body of a `cuda(ranks=1, ...)` test runs on each rank of `run_on_gpus`."""
    if (marker := pyfuncitem.get_closest_marker("cuda")) is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    body = functools.partial(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
    options = dict(marker.kwargs)
    run_on_gpus(options.pop("ranks", 1), body, **options)
    return True
