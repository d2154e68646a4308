"""What this thread knows about the block that it is in. Every block belongs to one thread."""

import threading
from typing import Any

from paraminit.tape.tensor.cell import Tape


class _CurrentBlock(threading.local):
    is_recording = False
    """Whether new tensors are placeholders."""

    in_compiled_call = False
    """Whether recording is paused for a compiled function, which needs real memory."""

    files_tape: Tape | None = None
    """The tape on which checkpoint files give placeholders. With None, they are read at once."""

    context: Any = None
    """The state of the outermost `InitContext`. context/context.py defines it."""

    constructors: Any = None
    """The module constructors that are running. context/constructors.py defines it."""


current_block = _CurrentBlock()
