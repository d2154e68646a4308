"""Ask about libraries that are slow to import, or not installed."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: no instance can exist before its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
