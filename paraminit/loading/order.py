"""Detect a load that comes too late: after steps that should have seen the checkpoint's values.

Plain code loads a model straight after building it. A step that runs on a lazy model between the
constructor and the load starts from the constructor's values. So an edit of a weight is lost, and a
tensor computed from a weight is stale. The tape shows both, and only what the tape shows is
reported. A real tensor has no tape, so there only PEFT's names and configs can show that an adapter
was made from the weights.

`model.apply(init)` is not an edit: it is the initialisation that a checkpoint is meant to
overwrite. It is recognised by its effect. It gives a tensor fresh values, which do not depend on
the old values, and does so in every layer of a class. Fresh values for only some of those layers
are an edit. The exception is a head that was initialised after an earlier checkpoint was loaded:
that is a script which started a run, and now resumes it.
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
    """A tensor that `checkpoint` overwrites, with the history of its values.

    Attributes:
        shape: The shape of the checkpoint's tensor. It differs from the entry's shape only under
            `on_mismatch="overlap"`.
        built_at: The tape's time when the network's constructor ended, or infinity if unknown.
        built: The recording of the tensor's values at that time, if there is one.
        now: The tensor's present value on the tape, if it is still lazy.
    """

    def __init__(
        self, entry: Entry, shape: torch.Size, checkpoint: Checkpoint, matched: Match
    ) -> None:
        holding = entry.holdings[-1]  # for a weight in low-precision storage, these are its codes
        self.entry, self.shape, self.tensor, self.matched = entry, shape, holding.tensor, matched
        self.checkpoint = checkpoint
        self.built_at = notes_of(matched.network).built_at or math.inf
        self.built = notes_of(holding.module).values_at(self.built_at).get(entry.key)
        self.now = _value(self.tensor, self.built)
        if entry.stored:  # look behind the codes, at the values that they were made from
            self.now = self.now and _value_behind(self.now.node)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The tape's nodes for the tensor as built, as it is now, and from earlier checkpoints."""
        nodes = [ref.node for ref in (self.built and self.built.ref, self.now) if ref]
        earlier = provenance.ancestors([self.now.node] if self.now else [])
        return nodes + [node for node in earlier if _is_checkpoint(node)]

    @property
    def kind(self) -> tuple[type, str]:
        """The module's class and the tensor's key, such as `(nn.Linear, "weight")`."""
        return own_class(self.entry.holdings[0].module), self.entry.key

    @property
    def is_whole_head(self) -> bool:
        """Whether the tensor is in a module named like a head, and is overwritten completely."""
        path = self.entry.name.split(".")[:-1]
        is_head = any(map(HEAD_NAME.search, path)) and not any(map(str.isdecimal, path))
        return is_head and self.shape == self.entry.shape

    def edit(self, as_built: set[Node]) -> "_Edit | None":
        """Return what was done to the overwritten part since the constructor, or None.

        `as_built` has the nodes that the constructor's values are made from.
        """
        built, shape = self.built, self.entry.shape
        # If the tensor was resized after the constructor and the checkpoint has the new shape, the
        # checkpoint was saved after that edit, as when a run is resumed. So nothing is lost.
        is_of_edited = built and self.shape == shape != built.shape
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
        steps_now = provenance.steps_of(value or tape.source_of(local(self.tensor)).ref)
        since = built.ref.node.time if self.built_at == math.inf else self.built_at
        origins = list(provenance.ancestors(steps_now))
        is_fresh = all(node.time > since and not _is_checkpoint(node) for node in origins)
        return _Edit(self, list(provenance.ancestors(made + made_in_shard)), is_fresh)


class _Edit(NamedTuple):
    """A change to the tensor `of` after the constructor, and the tape's `nodes` behind it."""

    of: Overwritten
    nodes: list[Node]
    is_fresh: bool
    """Whether the new values depend neither on the constructor's values nor on a checkpoint's."""

    def __str__(self) -> str:
        later = (node for node in self.nodes if node.site and node.time > self.of.built_at)
        last = max(later, key=lambda node: node.time, default=None)
        return self.of.entry.name + (f" ({last.label} at {last.site})" if last else "")


def too_late(
    model: nn.Module, overwritten: list[Overwritten], refilled: list[torch.Tensor]
) -> str | None:
    """Describe what goes wrong if these tensors are loaded only now, or return None.

    The `refilled` tensors are in no checkpoint, but are made anew from the loaded values.
    """
    entries = (item.entry for item in overwritten if item.shape == item.entry.shape)
    complete = {id(holding.tensor) for entry in entries for holding in entry.holdings}
    complete |= {id(tensor) for tensor in refilled}
    others = [target for target in find_targets([model]) if id(target.tensor) not in complete]
    residuals, unsplit = _decompositions(model, overwritten)
    stale = dict(_magnitudes(overwritten, others)) | unsplit
    overwritten = [item for item in overwritten if item.nodes]
    problems = []
    if edits := [str(edit) for edit in _lost_edits(overwritten) if edit.of not in residuals]:
        problems.append(
            f"They overwrite what was done to {some_of(edits, 2)} after the constructor."
        )
    for built_at in {item.built_at for item in overwritten}:
        stale.update(_computed([o for o in overwritten if o.built_at == built_at], others))
    if stale:
        first, *more = stale.values()
        rest = f", and so on for {len(more)} more" if more else ""
        problems.append(f"{first}{rest}.")
    if not problems:
        return None
    return (
        f"The weights come too late. {' '.join(problems)} Call paraminit.load(model, weights) "
        "straight after the constructor, or use from_pretrained inside the block."
    )


def _lost_edits(overwritten: list[Overwritten]) -> list[_Edit]:
    """Return the edits that the load would overwrite, apart from plain initialisation."""
    nodes = set(provenance.ancestors(item.built.ref.node for item in overwritten if item.built))
    edits = [(item, item.edit(nodes)) for item in overwritten]
    unedited_kinds = {
        item.kind for item, edit in edits if item.built and not edit and local(item.tensor).numel()
    }
    is_resumed = any(_is_checkpoint(node) for item in overwritten for node in item.nodes)

    def may_be_initialised(item: Overwritten) -> bool:
        return item.kind not in unedited_kinds or (is_resumed and item.is_whole_head)

    return [
        edit for item, edit in edits if edit and not (edit.is_fresh and may_be_initialised(item))
    ]


def _magnitudes(overwritten: list[Overwritten], others: list[Target]) -> Iterator[tuple[str, str]]:
    """Yield the name of each DoRA magnitude that the load makes stale, with a message.

    A magnitude is the norm of its layer's weight, even if it was not computed on the tape.
    """
    loaded = {item.entry.name for item in overwritten}
    for target in others:
        name = plain_name(target.name)
        layer, is_magnitude, _ = name.partition(_DORA_MAGNITUDE)
        weight = f"{layer}base_layer.weight"
        if is_magnitude and weight in loaded and not is_from_checkpoint(target):
            yield name, f"{name} was computed from the initial {weight}"


def _decompositions(
    model: nn.Module, overwritten: list[Overwritten]
) -> tuple[set[Overwritten], dict[str, str]]:
    """Check the adapters that split a weight in two, as PiSSA does: both parts must match.

    Return the weights that are loaded together with their adapter from one run. Also return a
    message for each adapter tensor that does not match its weight, by the tensor's name.
    """
    methods = {
        adapter: str(getattr(config, "init_lora_weights", "")).lower()
        for _, module in walk(model)
        for adapter, config in _adapter_configs(module).items()
    }
    methods = {name: method for name, method in methods.items() if splits_weights(method)}
    loaded = {item.entry.name: item for item in overwritten}
    checkpoints = {id(item.checkpoint): item.checkpoint for item in overwritten}
    adapters = functools.cache(lambda key: SavedAdapter(checkpoints[key]))
    residuals: set[Overwritten] = set()
    unsplit: dict[str, str] = {}
    if not methods:
        return residuals, unsplit
    for name in find_entries(model):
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
    """Yield a name and a message for each of `others` that depends on an overwritten tensor."""
    built_at = overwritten[0].built_at
    owners = {node: item.entry.name for item in overwritten for node in item.nodes}
    in_part = {id(item.tensor): item for item in overwritten if item.shape != item.entry.shape}
    for target in others:
        holding, name = target.holdings[0], plain_name(target.name)
        built = notes_of(holding.module).values_at(built_at).get(holding.key)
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
        # The notes do not record a plain attribute as built, so only its node's time on the tape
        # shows whether it was made after the constructor.
        elif holding.kind is TensorKind.ATTRIBUTE:
            made = [now.node] if now.node.time > built_at else []
            used = provenance.ancestors(made)
        else:
            used = provenance.ancestors([now.node])
        if owner := next((owners[node] for node in used if node in owners), None):
            yield (
                name,
                f"{name} was computed from the initial {'values' if owner == name else owner}",
            )


def _is_checkpoint(node: Node) -> bool:
    return isinstance(node, External) and any(checkpoint_tensors([node.source]))


def _value(tensor: torch.Tensor, built: tape.Recording | None) -> Ref | None:
    """Return the tape's value for the whole of a lazy tensor, or None for a real tensor."""
    if not tape.is_pending(local(tensor)):
        return None
    return provenance.whole_value(local(tensor), tensor.shape, built)


def _value_behind(node: Node) -> Ref | None:
    """Return the value that the codes at `node` were encoded from, if it is on the tape."""
    codes = next(
        (ancestor for ancestor in provenance.ancestors([node]) if isinstance(ancestor, External)),
        None,
    )
    values = next(iter(codes.source.inputs), None) if codes else None
    return values.ref if isinstance(values, tape.Recording) else None


def _has_values(tensor: torch.Tensor, built: tape.Recording, box: Region) -> bool:
    """Return whether this rank's shard of a real tensor still has the values `built` in `box`.

    The tensor is in memory already, so comparing its values costs little more.
    """
    for owned, memory in engines.owner_of(tensor).destinations(tensor):
        shared = overlap(owned, box)
        if shared is None:
            continue
        for step in steps(shared):
            with torch_ops.plain_torch():
                values = memory[relative(step, owned)].cpu()
                if not torch.equal(values, read_box(built, step, values.dtype)):
                    return False
    return True
