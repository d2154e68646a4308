"""Find the steps that should have come after the checkpoint, and came before it.

Plain code loads a model straight after building it. What is done to a lazy model in between starts
from the constructor's values: an edit is lost, and a tensor computed from them is wrong.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_ops
from paraminit.fill.loading.entries import Entry
from paraminit.managed.laziness import some_of
from paraminit.managed.notes import notes_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import Kind
from paraminit.modules.matcher import plain_name
from paraminit.ranks.dtensor import local
from paraminit.tape import provenance
from paraminit.tape.nodes import External, Node, Ref
from paraminit.weights.boxes import overlap, relative, steps, whole
from paraminit.weights.codes import read_box


class Overwritten:
    """A tensor of `network`, and the shape of the corner of it that a checkpoint fills."""

    def __init__(self, entry: Entry, shape: torch.Size, network: nn.Module) -> None:
        held = entry.holdings[-1]  # of a stored weight, its codes
        self.entry, self.shape, self.tensor = entry, shape, held.tensor
        self.built_at = notes_of(network).built_at or math.inf
        self.built = notes_of(held.module).values_at(self.built_at).get(entry.key)
        self.now = _value(self.tensor, self.built)
        if entry.stored:  # its codes are made from the values that it had
            self.now = self.now and _value_behind(self.now.node)

    @property
    def nodes(self) -> list[Node]:
        return [ref.node for ref in (self.built and self.built.ref, self.now) if ref]

    def edit(self) -> "_Edit | None":
        """What was done, after the constructor, to the part that is overwritten."""
        built, shape = self.built, self.entry.shape
        is_of_edited = built and self.shape == shape != built.shape  # as when a run is resumed
        if built is None or is_of_edited or len(built.shape) != len(shape):
            return None
        box = tuple(
            slice(0, min(sizes)) for sizes in zip(built.shape, shape, self.shape, strict=True)
        )
        if not tape.is_pending(local(self.tensor)):
            is_same = self.entry.stored or _has_values(self.tensor, built, box)
            return None if is_same else _Edit(self, [], is_fresh=False)
        made = provenance.changes(built.ref, self.now, box) if self.now else []
        made += provenance.changes_after_sharding(local(self.tensor))
        nodes = list(provenance.ancestors(made))
        is_fresh = all(node.time > built.ref.node.time for node in nodes)
        return _Edit(self, nodes, is_fresh) if made else None


class _Edit(NamedTuple):
    of: Overwritten
    nodes: list[Node]
    is_fresh: bool
    """Whether it has nothing of the constructor's values in it."""

    def __str__(self) -> str:
        later = (node for node in self.nodes if node.site and node.time > self.of.built_at)
        last = max(later, key=lambda node: node.time, default=None)
        return self.of.entry.name + (f" ({last.label} at {last.site})" if last else "")


def too_late(overwritten: list[Overwritten], targets: list[Target]) -> str | None:
    """What goes wrong if these tensors are only loaded now, if anything does."""
    entries = (each.entry for each in overwritten if each.shape == each.entry.shape)
    complete = {id(held.tensor) for entry in entries for held in entry.holdings}
    overwritten = [each for each in overwritten if each.nodes]
    problems = []
    if edits := [str(edit) for edit in _lost_edits(overwritten)]:
        problems.append(
            f"They overwrite what was done to {some_of(edits, 2)} after the constructor."
        )
    others = [target for target in targets if id(target.tensor) not in complete]
    stale: dict[str, str] = {}
    for built_at in {each.built_at for each in overwritten}:
        stale.update(_computed([o for o in overwritten if o.built_at == built_at], others))
    if stale:
        first, *more = stale.values()
        problems.append(f"{first}{f', and so on for {len(more)} more' if more else ''}.")
    if not problems:
        return None
    return (
        f"The weights come too late. {' '.join(problems)} Call paraminit.load(model, weights) "
        "straight after the constructor, or use from_pretrained inside the block."
    )


def _lost_edits(overwritten: list[Overwritten]) -> list[_Edit]:
    """Drawing most of a model anew, as `model.apply(init)` does, is still its initialisation."""
    edits = [edit for each in overwritten if (edit := each.edit())]
    redrawn = [e.of for e in edits if e.is_fresh and any(node.is_random for node in e.nodes)]
    if 2 * _matrices(redrawn) > _matrices(overwritten):
        return [edit for edit in edits if not edit.is_fresh]
    return edits


def _matrices(tensors: list[Overwritten]) -> int:
    return sum(len(each.shape) > 1 for each in tensors)


def _computed(overwritten: list[Overwritten], others: list[Target]) -> Iterator[tuple[str, str]]:
    """Each tensor that stays, and was made from one that does not; and that in words."""
    built_at = overwritten[0].built_at
    owners = {node: each.entry.name for each in overwritten for node in each.nodes}
    in_part = {id(each.tensor): each for each in overwritten if each.shape != each.entry.shape}
    new = []
    for target in others:
        held, name = target.holdings[0], plain_name(target.name)
        values = notes_of(held.module).values_at(built_at)
        built = values.get(held.key)
        if not target.is_pending:
            new += [name] if built or held.key not in values else []
            continue
        if (now := _value(target.tensor, built)) is None:
            continue
        if id(target.tensor) in in_part:
            made = [node for node in provenance.steps_of(now) if node.time > built_at]
            used = provenance.ancestors(made)
        elif built and built.shape == now.view.shape:
            made = provenance.changes(built.ref, now, whole(built.shape))
            used = provenance.ancestors([now.node] if made else [], without=[built.ref.node])
        elif held.kind is Kind.ATTRIBUTE:  # it has no notes, so only the time tells
            made = [now.node] if now.node.time > built_at else []
            used = provenance.ancestors(made)
        else:
            used = provenance.ancestors(made := [now.node])
        new += [name] if made else []
        if owner := next((owners[node] for node in used if node in owners), None):
            yield (
                name,
                f"{name} was computed from the initial {'values' if owner == name else owner}",
            )
    # What is done with values that have left the tape cannot be followed, so name what is near.
    reads = ((each.entry.name, _read_at(each)) for each in overwritten if new)
    for number, (name, site) in enumerate(read for read in reads if read[1]):
        use = "" if number else f", perhaps to compute {_nearest(new, name)}"  # one is shown
        yield name, f"The initial {name} was read at {site}{use}"


def _nearest(names: list[str], name: str) -> str:
    """Those of `names` in the innermost module around `name` that has any."""
    if name in names:
        return "its part that is not loaded"
    while not (found := [other for other in names if other.startswith(name)]):
        name = re.sub(r"[^.]*\.?$", "", name, count=1)
    return " or ".join(found[-3:])


def _read_at(each: Overwritten) -> object:
    """Where its values reached Python after the constructor, if they did."""
    if each.built is None:
        return None
    reads = (each.built.tape.reads.last(node) for node in each.nodes)
    return next((read.site for read in reads if read and read.time > each.built_at), None)


def _value(tensor: torch.Tensor, built: tape.Recording | None) -> Ref | None:
    if not tape.is_pending(local(tensor)):
        return None
    return provenance.whole_value(local(tensor), tensor.shape, built)


def _value_behind(node: Node) -> Ref | None:
    codes = next(
        (each for each in provenance.ancestors([node]) if isinstance(each, External)), None
    )
    values = getattr(codes.source, "inputs", [None])[0] if codes else None
    return values.ref if isinstance(values, tape.Recording) else None


def _has_values(tensor: torch.Tensor, built: tape.Recording, box: tape.Region) -> bool:
    """For a tensor that is no longer lazy. It has cost its memory, so comparing costs little."""
    for owned, memory in engines.owner_of(tensor).destinations(tensor):
        for step in steps(shared) if (shared := overlap(owned, box)) is not None else ():
            with torch_ops.plain_torch():
                values = memory[relative(step, owned)].cpu()
                if not torch.equal(values, read_box(built, step, values.dtype)):
                    return False
    return True
