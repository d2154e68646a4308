"""Decode text files and parse JSON, with the leniency that files edited by people need."""

import json
import re
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:(\*/)|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


def decode(raw: bytes) -> str:
    """Decode UTF-8, -16 or -32, drop the byte order mark, and normalise the line ends."""
    return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))


def parse_json(text: str) -> Any:
    """Parse JSON with comments and trailing commas, but no repeated keys. Empty text gives None.

    This is stricter than Hjson, which reads a typo such as a missing quote as part of a string.
    """

    def blank(match: re.Match[str]) -> str:
        is_open = match[0].startswith("/*") and not match[2]
        # Replacing a comment with spaces keeps the lines and columns in errors correct.
        return match[0] if match[1] or is_open else re.sub(r"[^\n]", " ", match[0])

    text = _LAST_COMMA.sub(blank, _COMMENT.sub(blank, text))
    return json.loads(text, object_pairs_hook=unique_keys) if text.strip() else None


def unique_keys(pairs: list[tuple[str, Any]], allow_equal: bool = False) -> dict[str, Any]:
    """Build a dict, and raise on a repeated key. This is an `object_pairs_hook` for `json`.

    With `allow_equal`, a key may be repeated with the same value.
    """
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and not allow_equal:
            times = sum(other == key for other, _ in pairs)
            raise ValueError(f"The key {key!r} comes {times} times. Keep one.")
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"{key} has two values")
    return result
