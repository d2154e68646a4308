import sys

import pytest
from torch import nn

from paraminit import materialize
from paraminit.ranks import progress
from tests.oracle import lazily, plainly


def build():
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))


@pytest.fixture
def shown(capsys, monkeypatch):
    """What a call draws, when any wait is a long one."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-6)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)

    def shown(model, terminal=True, **options):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
        materialize(model, **options)
        return capsys.readouterr().err.split("\r")[1:-1]

    return shown


@pytest.mark.parametrize(
    ("make", "loads", "verb"),
    [(lazily, False, "Initializing"), (lazily, True, "Loading"), (plainly, True, "Loading")],
)
def test_fills_and_loads_count_up_and_wipe_their_line(shown, make, loads, verb):
    *lines, last = shown(make(build), weights=build().state_dict() if loads else None)
    assert all(line.startswith(verb) for line in lines)
    assert [line.split()[2] for line in lines] == ["25%,", "50%,", "75%,", "100%,"]
    assert last.isspace()


def test_nothing_is_drawn_without_a_terminal_on_other_ranks_or_for_a_short_wait(shown, monkeypatch):
    assert shown(lazily(build), terminal=False) == []
    monkeypatch.setenv("RANK", "1")
    assert shown(lazily(build)) == []
    monkeypatch.delenv("RANK")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    assert shown(lazily(build)) == []
