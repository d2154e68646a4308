"""A pytest plugin: `-p tests.gpu.share --share 1/4` runs every fourth test that uses a device."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = list(filter(_uses_a_device, items))[index::count]


def _uses_a_device(item):
    is_here = item.path.is_relative_to(Path(__file__).parent)
    starts_ranks = "run_on_gpus" in item.function.__code__.co_names
    return is_here or starts_ranks or item.get_closest_marker("cuda")
