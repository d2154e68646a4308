"""How each operator is recorded. An operator without a rule is still exact, but replays whole.

A rule is a function that takes an `Operation`, adds nodes to the graph, and returns the operator's
result. It may instead return NotImplemented, to have whole.py record the call, or raise
`CannotDefer`, to have the call run at once. Importing this package registers all rules.

Read operation.py first, then memory.py for simple rules, and whole.py for the fallback.
"""

# ruff: noqa: F401
from paraminit.tape.rules import (
    draws,
    elementwise,
    memory,
    outputs,
    quantizers,
    reads,
    rejection,
    tables,
)
from paraminit.tape.rules.registry import CUSTOM_RULES, DEVICE_NEUTRAL, RULES
from paraminit.tape.rules.views import record_view, view_by
from paraminit.tape.rules.whole import record_whole
