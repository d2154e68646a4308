import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def in_memory():
    """A folder for tests that save hundreds of times, where flushing takes no time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as name:
        yield Path(name)
