"""Parse phrases for block numbers, such as `"first-3"`, `"range-2-5"` and `"every-2"`."""

import re

WORDS = ("all", "none", "first-n", "last-n", "middle-n", "every-n", "range-a-b")
_PHRASE = re.compile(r"(first|last|middle|every|range)\W*(\d.*)?", re.IGNORECASE)


def is_phrase(text: str) -> bool:
    """Return whether `text` is meant as block numbers, well formed or not."""
    return text.lower() in ("all", "none") or _PHRASE.fullmatch(text) is not None


def numbers_in(phrase: str, size: int) -> range:
    """Return the numbers that `phrase` picks from a stack of `size` blocks."""
    word, *rest = phrase.lower().split("-")
    counts = [int(part) for part in rest] if all(part.isdecimal() for part in rest) else None
    everything = range(size)
    match word, counts:
        case "all", []:
            return everything
        case "none", []:
            return range(0)
        case "first", [count]:
            return everything[:count]
        case "last", [count]:
            return everything[max(size - count, 0) :]
        case "middle", [count]:
            start = max((size - 1) // 2 - count // 2, 0)
            return everything[start : start + count]
        case "every", [step] if step > 0:
            return everything[::step]
        case "range", [start, stop] if start <= stop:
            return everything[start:stop]
        case "range", [start, stop]:
            raise ValueError(f"{phrase!r} is reversed. Did you mean 'range-{stop}-{start}'?")
    raise ValueError(
        f"{phrase!r} is not one of {', '.join(WORDS)}, with whole numbers (from 1 for every-n)."
    )
