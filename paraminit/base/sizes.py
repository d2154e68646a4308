"""Parse and format byte counts, such as "6GiB"."""

import re
from fractions import Fraction
from numbers import Real

_PREFIXES = "KMGTP"
_SIZE = re.compile(
    rf"(?P<number>(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d\d?)?)\s*"
    rf"((?P<prefix>[{_PREFIXES}])(?P<binary>i)?)?B?",
    re.IGNORECASE,
)


def parse_size(size: str | int | float) -> int:
    """Return the bytes in `"6GiB"`, `"80 GB"` or a plain number, rounded down.

    KB, MB, GB, TB and PB are powers of 1000; KiB to PiB are powers of 1024. Case does not matter.
    """
    if isinstance(size, bool) or not isinstance(size, str | Real):
        raise TypeError(f"A size is a number of bytes or a string such as '6GiB', not {size!r}.")
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise ValueError(
            f"{size!r} is not a size. Write a number that is not negative, then B, "
            "KB, MB, GB, TB (powers of 1000) or KiB, MiB, GiB, TiB (powers of 1024): '6GiB'."
        )
    number = Fraction(match["number"].replace("_", ""))
    if match["prefix"]:
        power = _PREFIXES.index(match["prefix"].upper()) + 1
        return int(number * (1024 if match["binary"] else 1000) ** power)
    if number.denominator != 1 and number < 1024:
        raise ValueError(f"{size!r} is not a whole number of bytes. Add a unit, as in '1.5GiB'.")
    return int(number)


def format_size(size: int | float) -> str:
    """Format `size` bytes in binary units, to three significant digits: `"1.50 GiB"`."""
    value, power = float(size), 0
    while abs(value) >= 1023.5 and power < len(_PREFIXES):
        value, power = value / 1024, power + 1
    if power == 0:
        return f"{value:.0f} B"
    if abs(value) < 9.995:
        decimals = 2
    elif abs(value) < 99.95:
        decimals = 1
    else:
        decimals = 0
    return f"{value:.{decimals}f} {_PREFIXES[power - 1]}iB"
