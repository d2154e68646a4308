"""How PEFT applies a config's `rank_pattern` and `alpha_pattern` to a layer."""

from collections.abc import Mapping


def value_for(layer: str, patterns: Mapping[str, float] | None, default: float) -> float:
    from peft.utils.other import get_pattern_key

    patterns = patterns or {}
    return patterns.get(get_pattern_key(list(patterns), layer), default)
