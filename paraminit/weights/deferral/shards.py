"""Notice a save that replaces a checkpoint while a library is between two of its shard files."""

import os
import re
import weakref
from pathlib import Path

from paraminit import tape
from paraminit.weights.checkpoint import saved_over
from paraminit.weights.pinning import Version

_NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")
_Series = dict[Path, Version]
_opened: "weakref.WeakKeyDictionary[tape.Tape, dict[Path, _Series]]" = weakref.WeakKeyDictionary()


def note_opened(block: tape.Tape, path: Path) -> None:
    """Record that a shard file is opened. Raise if the previous one has been replaced since."""
    if not _NUMBER.search(path.name):
        return
    series = _opened.setdefault(block, {}).setdefault(
        path.with_name(_NUMBER.sub("", path.name)), {}
    )
    if path in series:  # the checkpoint is being loaded once more
        series.clear()
    for earlier, version in list(series.items())[-1:]:
        if earlier.exists() and Version.of(os.stat(earlier)) != version:
            series.clear()
            raise saved_over(path.parent)
    series[path] = Version.of(os.stat(path))
