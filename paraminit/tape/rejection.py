"""Rejection loops, as in `trunc_normal_`: draw again where the values are out of bounds.

    while (mask := (x < low) | (x > high)).any():
        x = torch.where(mask, torch.empty_like(x).normal_(), x)

Each `x` is recorded as one node, which any region can be made from. Only the number of rounds
depends on the whole tensor, and one search finds it.
"""

from paraminit import rng
from paraminit._compat.frames import user_site
from paraminit.tape.cell import Cell
from paraminit.tape.masks import bounds_tested, whole_node
from paraminit.tape.nodes import Drawn, Redrawn, Ref

# In the first rounds, so few elements settle that there is to be another.
_GLANCE = 1 << 12


def redrawn(mask: Ref, if_true: Ref, if_false: Ref) -> Redrawn | None:
    """The value of a `where`, if it is one more round."""
    chosen = whole_node(if_true), whole_node(if_false)
    for outside, (new, old) in ((True, chosen), (False, chosen[::-1])):
        if type(new) is Drawn and isinstance(old, Drawn) and new.draw == old.draw:
            node, bounds = bounds_tested(mask, outside) or (None, None)
            if bounds and node is old and (rounds := old.rounds(bounds)):
                later = Redrawn(old, new.position, bounds, user_site())
                counts = old.rejected.get(bounds, ())
                if len(counts) > 1 and rounds.is_followed_by(new.position):
                    later.rejected = {bounds: counts[1:]}
                return later
    return None


def count_rejected(cell: Cell, mask: Ref, outside: bool, *, at_most_one: bool) -> int | None:
    """How often `mask`, a value of `cell`, is `outside`. None if it is no test of bounds."""
    if (tested := bounds_tested(mask, outside)) is None:
        return None
    node, bounds = tested
    if (reach := node.draw.bounds()) and bounds.low <= reach[0] and reach[1] <= bounds.high:
        return 0
    if (rounds := node.rounds(bounds)) is None:
        return None
    cell.check_readable()
    if bounds not in node.rejected:
        if at_most_one and node.numel > _GLANCE and rounds.rejects_any_before(_GLANCE):
            return 1
        counts, ranks = (cell.tape.search or _search_alone)(rounds)
        node.rejected, node.searched_by = {bounds: counts}, ranks
    return node.rejected[bounds][0]


def _search_alone(rounds: rng.Rounds) -> tuple[list[int], int]:
    return rounds.count_rejected(0, rounds.draw.numel).tolist(), 1
