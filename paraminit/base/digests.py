"""The short hash by which ranks compare values."""

import hashlib


def short_hash(value: object) -> int:
    """Of the value's `repr`. It fits an int64, so ranks can compare it in one all-reduce."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")
