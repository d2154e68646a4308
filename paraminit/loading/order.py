"""Find the steps that should have come after the checkpoint, and came before it.

Plain code loads a model straight after building it. What is done to a lazy model in between starts
from the constructor's values: an edit is lost, and a tensor computed from them is wrong. The tape
shows both, and only what it shows is reported. A tensor with values has no tape, so there only
PEFT's names and configs can show that an adapter was made from the weights.

`model.apply(init)` is no edit: it is the initialisation that a checkpoint is meant to overwrite. It
is recognised by what it does. It gives a tensor values that owe nothing to the old ones, and does
so in every layer of a class. New values for only some of those layers are an edit, except for a
head's after an earlier checkpoint: that is a script which started a run, and now resumes it.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_ops
from paraminit.base.boxes import Region, overlap, relative, steps, whole
from paraminit.loading.entries import Entry, find_entries
from paraminit.loading.heads import HEAD_NAME
from paraminit.loading.matching import Match
from paraminit.loading.outcome import is_from_checkpoint
from paraminit.loading.residuals import SavedAdapter, splits_weights
from paraminit.managed.laziness import some_of
from paraminit.managed.notes import notes_of
from paraminit.managed.targets import Target, find_targets
from paraminit.modules.classes import own_class
from paraminit.modules.holdings import TensorKind, walk
from paraminit.modules.matcher import plain_name
from paraminit.ranks.dtensor import local
from paraminit.tape import provenance
from paraminit.tape.graph import External, Node, Ref
from paraminit.weights import Checkpoint
from paraminit.weights.codes import read_box
from paraminit.weights.identity import checkpoint_tensors

_DORA_MAGNITUDE = "lora_magnitude_vector."


class Overwritten:
    """A tensor, and the shape of the corner of it that the `checkpoint` fills."""

    def __init__(
        self, entry: Entry, shape: torch.Size, checkpoint: Checkpoint, matched: Match
    ) -> None:
        held = entry.holdings[-1]  # of a stored weight, its codes
        self.entry, self.shape, self.tensor, self.matched = entry, shape, held.tensor, matched
        self.checkpoint = checkpoint
        self.built_at = notes_of(matched.network).built_at or math.inf
        self.built = notes_of(held.module).values_at(self.built_at).get(entry.key)
        self.now = _value(self.tensor, self.built)
        if entry.stored:  # its codes are made from the values that it had
            self.now = self.now and _value_behind(self.now.node)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Its values as built, as an earlier checkpoint gave them, and now."""
        nodes = [ref.node for ref in (self.built and self.built.ref, self.now) if ref]
        earlier = provenance.ancestors([self.now.node] if self.now else [])
        return nodes + [node for node in earlier if _is_checkpoint(node)]

    @property
    def kind(self) -> tuple[type, str]:
        """Such as the weight of an `nn.Linear`."""
        return own_class(self.entry.holdings[0].module), self.entry.key

    @property
    def is_whole_head(self) -> bool:
        path = self.entry.name.split(".")[:-1]
        is_head = any(map(HEAD_NAME.search, path)) and not any(map(str.isdecimal, path))
        return is_head and self.shape == self.entry.shape

    def edit(self, as_built: set[Node]) -> "_Edit | None":
        """What was done to the overwritten part, since the model had the values `as_built`."""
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
        made = provenance.changes(built.ref, self.now, box, as_built) if self.now else []
        made_in_shard = provenance.changes_after_sharding(local(self.tensor))
        if not (made or made_in_shard):
            return None
        value = self.now if made and not made_in_shard else None
        steps_now = provenance.steps_of(value or tape.recording(local(self.tensor)).ref)
        since = built.ref.node.time if self.built_at == math.inf else self.built_at
        origins = list(provenance.ancestors(steps_now))
        is_fresh = all(node.time > since and not _is_checkpoint(node) for node in origins)
        return _Edit(self, list(provenance.ancestors(made + made_in_shard)), is_fresh)


class _Edit(NamedTuple):
    of: Overwritten
    nodes: list[Node]
    is_fresh: bool
    """Whether it has nothing of the constructor's values in it, nor of a checkpoint's."""

    def __str__(self) -> str:
        later = (node for node in self.nodes if node.site and node.time > self.of.built_at)
        last = max(later, key=lambda node: node.time, default=None)
        return self.of.entry.name + (f" ({last.label} at {last.site})" if last else "")


def too_late(
    model: nn.Module, overwritten: list[Overwritten], refilled: list[torch.Tensor]
) -> str | None:
    """What goes wrong if these tensors are only loaded now, if anything does.

    The `refilled` tensors are in no checkpoint, but are made anew from the loaded values.
    """
    entries = (each.entry for each in overwritten if each.shape == each.entry.shape)
    complete = {id(held.tensor) for entry in entries for held in entry.holdings}
    complete |= {id(tensor) for tensor in refilled}
    others = [target for target in find_targets([model]) if id(target.tensor) not in complete]
    residuals, unsplit = _decompositions(model, overwritten)
    stale = dict(_magnitudes(overwritten, others)) | unsplit
    overwritten = [each for each in overwritten if each.nodes]
    problems = []
    if edits := [str(edit) for edit in _lost_edits(overwritten) if edit.of not in residuals]:
        problems.append(
            f"They overwrite what was done to {some_of(edits, 2)} after the constructor."
        )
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
    nodes = set(provenance.ancestors(each.built.ref.node for each in overwritten if each.built))
    edits = [(each, each.edit(nodes)) for each in overwritten]
    as_built = {
        each.kind for each, edit in edits if each.built and not edit and local(each.tensor).numel()
    }
    is_resumed = any(_is_checkpoint(node) for each in overwritten for node in each.nodes)

    def may_be_initialised(each: Overwritten) -> bool:
        return each.kind not in as_built or (is_resumed and each.is_whole_head)

    return [
        edit for each, edit in edits if edit and not (edit.is_fresh and may_be_initialised(each))
    ]


def _magnitudes(overwritten: list[Overwritten], others: list[Target]) -> Iterator[tuple[str, str]]:
    """DoRA's magnitudes are their layer's norms, also where they were computed off the tape."""
    loaded = {each.entry.name for each in overwritten}
    for target in others:
        layer, is_magnitude, _ = (name := plain_name(target.name)).partition(_DORA_MAGNITUDE)
        weight = f"{layer}base_layer.weight"
        if is_magnitude and weight in loaded and not is_from_checkpoint(target):
            yield name, f"{name} was computed from the initial {weight}"


def _decompositions(
    model: nn.Module, overwritten: list[Overwritten]
) -> tuple[set[Overwritten], dict[str, str]]:
    """PiSSA and its like split a weight in two, so both parts must come from one run.

    Returns the weights for which they do, and the adapter's tensors for which they do not.
    """
    methods = {
        adapter: str(getattr(config, "init_lora_weights", "")).lower()
        for _, module in walk(model)
        for adapter, config in _adapter_configs(module).items()
    }
    methods = {name: each for name, each in methods.items() if splits_weights(each)}
    loaded = {each.entry.name: each for each in overwritten}
    checkpoints = {id(each.checkpoint): each.checkpoint for each in overwritten}
    adapters = functools.cache(lambda key: SavedAdapter(checkpoints[key]))
    residuals, unsplit = set(), {}
    for name in find_entries(model) if methods else ():
        layer, is_factor, rest = name.partition("lora_B.")
        weight, factor = loaded.get(f"{layer}base_layer.weight"), loaded.get(name)
        if not (is_factor and weight and (method := methods.get(rest.removesuffix(".weight")))):
            continue
        found = weight.matched.found
        if factor and (
            factor.entry in found or adapters(id(factor.checkpoint)).goes_with(found[weight.entry])
        ):
            residuals.add(weight)
        else:
            unsplit[name] = f"{name} was computed from the initial {weight.entry.name}, by {method}"
    return residuals, unsplit


def _adapter_configs(module: nn.Module) -> dict[str, object]:
    configs = vars(module).get("peft_config")
    return configs if isinstance(configs, dict) else {}


def _computed(overwritten: list[Overwritten], others: list[Target]) -> Iterator[tuple[str, str]]:
    """Each tensor that stays, and was made from one that does not; and that in words."""
    built_at = overwritten[0].built_at
    owners = {node: each.entry.name for each in overwritten for node in each.nodes}
    in_part = {id(each.tensor): each for each in overwritten if each.shape != each.entry.shape}
    for target in others:
        held, name = target.holdings[0], plain_name(target.name)
        built = notes_of(held.module).values_at(built_at).get(held.key)
        if (now := _value(target.tensor, built)) is None:
            if id(target.tensor) in in_part and built and built.shape != target.tensor.shape:
                yield name, f"{name} was resized while it had its initial values"
            continue
        if id(target.tensor) in in_part:
            made = [node for node in provenance.steps_of(now) if node.time > built_at]
            used = provenance.ancestors(made)
        elif built and built.shape == now.view.shape:
            made = provenance.changes(built.ref, now, whole(built.shape))
            used = provenance.ancestors([now.node] if made else [], without=[built.ref.node])
        elif held.kind is TensorKind.ATTRIBUTE:  # it has no notes, so only the time tells
            made = [now.node] if now.node.time > built_at else []
            used = provenance.ancestors(made)
        else:
            used = provenance.ancestors(made := [now.node])
        if owner := next((owners[node] for node in used if node in owners), None):
            yield (
                name,
                f"{name} was computed from the initial {'values' if owner == name else owner}",
            )


def _is_checkpoint(node: Node) -> bool:
    return isinstance(node, External) and any(checkpoint_tensors([node.source]))


def _value(tensor: torch.Tensor, built: tape.Recording | None) -> Ref | None:
    if not tape.is_pending(local(tensor)):
        return None
    return provenance.whole_value(local(tensor), tensor.shape, built)


def _value_behind(node: Node) -> Ref | None:
    codes = next(
        (each for each in provenance.ancestors([node]) if isinstance(each, External)), None
    )
    values = next(iter(codes.source.inputs), None) if codes else None
    return values.ref if isinstance(values, tape.Recording) else None


def _has_values(tensor: torch.Tensor, built: tape.Recording, box: Region) -> bool:
    """For a tensor that is no longer lazy. It has cost its memory, so comparing costs little."""
    for owned, memory in engines.owner_of(tensor).destinations(tensor):
        for step in steps(shared) if (shared := overlap(owned, box)) is not None else ():
            with torch_ops.plain_torch():
                values = memory[relative(step, owned)].cpu()
                if not torch.equal(values, read_box(built, step, values.dtype)):
                    return False
    return True
