"""How each kind of fill uses the stream, checked against the installed torch at first use.

For each kind and dtype, torch's own kernel makes small probe draws. The candidate rule that
predicts their values and the generator's final state is used from then on. The native sampler is
used only if it reproduces a probe bit for bit. If no rule fits, `plan_draw` returns None.
"""

import itertools
from typing import Any, NamedTuple

import torch

from paraminit._compat import torch_rng
from paraminit.rng import native
from paraminit.rng.draw import GROUP, Draw, exact_integers, is_ordinary
from paraminit.rng.native import Rows, Variant
from paraminit.rng.position import Position

_WIDE_RANGE = 1 << 28  # for a range this wide, `random_` takes two words an element
# The parameters of the probe draws, which are not round numbers in any dtype. In the narrow
# interval, many uniform samples round to the upper end.
_PROBES: dict[str, list[tuple[Any, ...]]] = {
    "normal": [(0.0137, 1.7093)],
    "uniform": [(-0.7311, 1.9173), (100.0, 100.0001)],
    "bernoulli": [(0.37,)],
    "exponential": [(1.37,)],
}


class DrawRule(NamedTuple):
    """How many words of the stream a kind of fill uses, and where its elements lie."""

    width: int
    """The number of words for each element."""
    draws_remainder: bool
    """Whether `normal_` draws words for an incomplete last group before it redraws the last 16."""
    variant: Variant | None = None
    """How the native sampler reproduces the values, if it does."""

    def redraw_offset(self, draw: Draw) -> int | None:
        """Return the word at which the last 16 elements are drawn again, or None."""
        remainder = draw.numel % GROUP
        if draw.kind != "normal" or not remainder:
            return None
        return self.width * (draw.numel if self.draws_remainder else draw.numel - remainder)

    def words(self, draw: Draw) -> int:
        """Return how many words the whole draw uses."""
        redraw = self.redraw_offset(draw)
        return self.width * draw.numel if redraw is None else redraw + self.width * GROUP


checked: dict[tuple[str, torch.dtype, bool], DrawRule | None] = {}
"""The rules found so far, by kind, dtype and whether the range is wide. None if no rule fits."""


def plan_draw(
    kind: str, dtype: torch.dtype, numel: int, params: tuple[Any, ...], contiguous: bool
) -> Draw | None:
    """Describe a fill of a dense tensor, or return None if torch has to run it."""
    if kind == "normal" and (numel < GROUP or not contiguous):
        return None
    if not is_ordinary(kind, dtype, params):
        return None
    draw = Draw(kind, dtype, numel, tuple(params))
    return draw if _find_rule(draw) else None


def rule_for(draw: Draw) -> DrawRule:
    if rule := _find_rule(draw):
        return rule
    raise RuntimeError(
        f"torch {torch.__version__} cannot skip or slice {draw.kind}_ in {draw.dtype} on this "
        "machine. Build the model again in this process."
    )


def _find_rule(draw: Draw) -> DrawRule | None:
    wide = draw.kind == "random" and draw.params[1] - draw.params[0] >= _WIDE_RANGE
    key = (draw.kind, draw.dtype, wide)
    if key not in checked:
        with torch_rng.without_modes():
            checked[key] = _check(*key)
    return checked[key]


def _check(kind: str, dtype: torch.dtype, wide: bool) -> DrawRule | None:
    """Return the rule that torch's kernel follows for this kind and dtype, or None."""
    generator = torch.Generator("cpu").manual_seed(2)
    if generator.get_state().numel() != torch_rng.STATE_BYTES:
        return None
    torch.empty(3, dtype=torch.float64, device="cpu").normal_(generator=generator)
    origin = Position.of(generator)  # in mid-window, and with a normal sample cached
    probes = [_integer_probe(dtype, wide)] if kind == "random" else _PROBES[kind]
    draws = [Draw(kind, dtype, numel, probes[0]) for numel in (1024, 1029)]
    for width, draws_remainder in itertools.product((1, 2), (True, False)):
        rule = DrawRule(width, draws_remainder)
        if all(_follows(rule, draw, origin) for draw in draws):
            return rule._replace(variant=_find_variant(kind, dtype, origin))
    return None


def _integer_probe(dtype: torch.dtype, wide: bool) -> tuple[int, int]:
    """Return the `random_` range nearest to `_WIDE_RANGE`, on the side that `wide` asks for."""
    return 0, _WIDE_RANGE if wide else min(_WIDE_RANGE - 1, exact_integers(dtype)[1] + 1)


def _follows(rule: DrawRule, draw: Draw, origin: Position) -> bool:
    """Return whether the rule predicts the final generator state, a slice and the last elements."""

    def run_from(word: int, numel: int) -> torch.Tensor:
        return draw.run(draw.empty(numel), origin.after(word).generator())

    generator = origin.generator()
    whole = draw.run(draw.empty(draw.numel), generator)
    words = rule.words(draw)
    return (
        Position.of(generator).digest() == origin.after(words).digest()
        and torch.equal(run_from(rule.width * 656, 160), whole[656:816])
        and torch.equal(run_from(words - rule.width * GROUP, GROUP), whole[-GROUP:])
    )


def _find_variant(kind: str, dtype: torch.dtype, origin: Position) -> Variant | None:
    """Return the variant of the native sampler that matches torch bit for bit, or None."""
    if kind not in ("normal", "uniform") or dtype not in native.FORMATS:
        return None
    if not native.kernel().has_samplers:
        return None
    candidates = [Variant(fuses, wraps) for fuses in (True, False) for wraps in (True, False)]
    if dtype != torch.float32:
        # Rounding to 16 bits hides most last-bit differences, so float32 must pass the check too.
        parent = _find_rule(Draw(kind, torch.float32, 0, ()))
        if parent is None or parent.variant is None:
            return None
        candidates = [variant for variant in candidates if variant.fuses == parent.variant.fuses]
    draws = [Draw(kind, dtype, 1 << 15, params) for params in _PROBES[kind]]
    expected = [(draw, draw.run(draw.empty(draw.numel), origin.generator())) for draw in draws]
    for variant in candidates:
        if all(_reproduces(variant, draw, origin, whole) for draw, whole in expected):
            return variant
    return None


def _reproduces(variant: Variant, draw: Draw, origin: Position, whole: torch.Tensor) -> bool:
    for stored in native.FORMATS:
        if native.can_store(draw.dtype, stored):
            out = torch.empty(draw.numel, dtype=stored, device="cpu")
            native.sample(draw, variant, origin.anchor, 0, Rows(0, 1, draw.numel, 0), out)
            if not torch.equal(out, whole.to(stored)):
                return False
    return True
