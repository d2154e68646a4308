"""A pytest plugin for the workers of `python -m tests.gpu`.

`--share=1/4` runs every fourth test that uses a device. `--outcomes=FILE` gets a line of JSON as
each test ends, so that killing the worker loses none.
"""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--share", required=True)
    parser.addoption("--outcomes", type=Path, required=True)


def pytest_configure(config):
    config.pluginmanager.register(_Outcomes(config.getoption("outcomes")))


class _Outcomes:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            line = {
                "name": report.nodeid,
                "outcome": report.outcome,
                "message": report.longreprtext,
            }
            with open(self.path, "a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)

    pytest_collectreport = pytest_runtest_logreport


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = list(filter(_uses_a_device, items))[index::count]


def _uses_a_device(item):
    is_here = item.path.is_relative_to(Path(__file__).parent)
    starts_ranks = "run_on_gpus" in item.function.__code__.co_names
    return is_here or starts_ranks or item.get_closest_marker("cuda")
