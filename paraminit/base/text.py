"""The check for repeated keys, of which JSON parsers silently keep the last."""

from typing import Any


def unique_keys(pairs: list[tuple[str, Any]], allow_equal: bool = False) -> dict[str, Any]:
    """An `object_pairs_hook`. With `allow_equal`, a key may be repeated with the same value."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and not allow_equal:
            times = sum(other == key for other, _ in pairs)
            raise ValueError(f"The key {key!r} comes {times} times. Keep one.")
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"{key} has two values")
    return found
