"""How each operator is recorded. One without a rule is still exact, but replays whole."""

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
