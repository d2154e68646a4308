"""Tests whose bodies run on ranks, with one start of the ranks for all those of a file."""

import collections
import functools
import importlib

from tests.ranks import run_ranks

_BODIES = collections.defaultdict(dict)


def on_ranks(world_size):
    """If anything in a batch fails, each of its tests runs alone, to say which."""

    def decorate(body):
        batch = body.__module__, world_size
        _BODIES[batch][body.__name__] = body

        def test():
            if not _passes(batch):
                run_ranks(world_size, _run, batch, [body.__name__])

        test.__name__, test.__doc__ = body.__name__, body.__doc__
        return test

    return decorate


@functools.cache
def _passes(batch):
    try:
        run_ranks(batch[1], _run, batch, list(_BODIES[batch]))
    except AssertionError:
        return False
    return True


def _run(batch, names):
    importlib.import_module(batch[0])
    for name in names:
        _BODIES[batch][name]()
