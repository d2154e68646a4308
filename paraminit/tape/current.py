"""Per-thread state of the current `InitContext` block. Every block belongs to one thread."""

import threading
from typing import Any

from paraminit.tape.tensor.cell import Tape


class _CurrentBlock(threading.local):
    """Each thread sees its own values of these attributes."""

    is_recording = False
    """Whether new tensors are placeholders."""

    in_compiled_call = False
    """Whether recording is paused for a compiled function, which needs real memory."""

    files_tape: Tape | None = None
    """The tape for the placeholders of checkpoint tensors. If None, files are read at once."""

    context: Any = None
    """The state of the outermost `InitContext`. context/context.py defines it."""

    constructors: Any = None
    """The module constructors that are running. context/constructors.py defines it."""


current_block = _CurrentBlock()
