"""The short hash by which ranks compare values."""

import hashlib


def short_hash(value: object) -> int:
    """Hash the value's `repr` to fit an int64, so that ranks can compare it in one all-reduce."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")
