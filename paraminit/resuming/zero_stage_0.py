"""Find the parameter names for optimizer state that a model-parallel job saved at ZeRO stage 0.

Each rank's optimizer numbers its own shards, so the numbers mean nothing in another layout. But the
same rank's model file has the shards' names, in the model's order. The shards are *dealt* to the
groups one by one, like cards: each shard must fit the next entry of exactly one group. In half
precision, the master weights prove each choice. In float32, only shapes can be compared. This job's
own groups must then be in the model's order, as evidence that the script builds them that way. An
optimizer that was given `named_parameters()` has saved the names, and those decide.

A pipeline's files do not say where a stage ends. A stage is taken to end where its optimizer's
entries run out.
"""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from paraminit._compat import zero_splits
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.resuming import state_dicts
from paraminit.resuming.rank_buffers import persistent_buffers
from paraminit.resuming.saved import (
    SavedOptimizer,
    SavedParameter,
    is_element_wise,
    is_source,
    map_leaves,
)
from paraminit.resuming.slots import LiveOptimizer
from paraminit.resuming.zero_shards import Groups, joined
from paraminit.weights.identity import sample
from paraminit.weights.zero import ZeroSave, expecting_zero
from paraminit.weights.zero.folder import FileKind
from paraminit.weights.zero.layers import layer_of
from paraminit.weights.zero.shards import ShardKey, Window, is_rounded_copy

Shards = dict[ShardKey, Source]
Dealt = dict[ShardKey, SavedParameter]


class _Listing(NamedTuple):
    """How a script's optimizer may have listed the parameters."""

    replaced_last: bool = False
    """AutoEP appends its new parameters to a list that was made before the engine."""
    with_frozen: bool = False
    with_empty: bool = False


def numbered(label: str, layout: str, state_dict: dict[str, Any]) -> SavedOptimizer:
    """Return one rank's saved optimizer, whose parameters usually have numbers and no names.

    In half precision, DeepSpeed's wrapper adds master weights: one for each parameter, or one flat
    tensor for each group.
    """
    saved = state_dicts.from_state_dict(
        label, layout, state_dict.get("optimizer_state_dict", state_dict)
    )
    saved.is_flat = "fp32_groups_flat" in state_dict
    by_parameter = [master for group in state_dict.get("fp32_groups", ()) for master in group]
    if masters := state_dict.get("fp32_groups_flat", by_parameter):
        for parameter, master in zip(saved.parameters.values(), masters, strict=True):
            parameter.master = master.source()
    return saved


def groups_of(save: ZeroSave) -> Groups:
    """Return the parameter groups of all pipeline stages."""
    groups, label = Groups(save), str(save.folder.path)
    for rank in range(0, save.folder.degrees.model, save.folder.degrees.tensor):
        state_dict = save.folder.model(rank)["optimizer"]
        of_rank = state_dict.get("optimizer_state_dict", state_dict)["param_groups"]
        groups.add([state_dicts.settings_of(label, group) for group in of_rank])
    return groups


def named(save: ZeroSave, live: LiveOptimizer) -> dict[str, SavedParameter]:
    """Return the saved parameters by name. Raise if nothing proves which is which."""
    with expecting_zero(save.folder.path):
        dealer = _Dealer(save, live)
        for with_frozen, with_empty in itertools.product((False, True), repeat=2):
            if (dealt := dealer.deal_in_either_order(with_frozen, with_empty)) is not None:
                return joined(save, dealt)
        save.check_stage_0(save.shards())  # a file of another step is the likelier cause
    raise save.folder.load_error(
        "at ZeRO stage 0 its optimizers' entries have numbers and no names, and nothing proves "
        "which parameters they belong to. Resume on the layout that saved it, and save again with "
        "paraminit.save, which stores names."
    )


class _Dealer:
    """Pairs each rank's shards with its optimizer's entries. A failed attempt returns None."""

    def __init__(self, save: ZeroSave, live: LiveOptimizer) -> None:
        self._save, self._live, self._groups = save, live, groups_of(save)
        self._shards, self._members = save.shards(), live.members()
        self._first_names = {w.identity: name for name, w in reversed(live.parameters.items())}
        numbers = {id(group): number for number, group in enumerate(live.optimizer.param_groups)}
        self._live_groups = {m.name: numbers[id(s.group)] for s in live.slots for m in s.members}
        ranks = range(save.folder.degrees.model)
        self._buffers = {name for rank in ranks for name in save.folder.model(rank)["buffer_names"]}
        # The save lists a module's buffers under its first name only.
        self._live_buffers = persistent_buffers(live)
        self._optimizer = functools.cache(self._read_optimizer)
        self._listing = _Listing()
        replaced = (key.name for key in self._shards if save.experts.is_made_by_autoep(key.name))
        self._replaced = set(map(save.joiner.unmodified.name, replaced))

    def deal_in_either_order(self, with_frozen: bool, with_empty: bool) -> Dealt | None:
        """Deal with AutoEP's parameters in the model's order, and then with them last.

        Equal shapes may fit both orders. The live optimizer's order then decides.
        """
        in_order = self._deal_all(_Listing(False, with_frozen, with_empty))
        is_proved = in_order is not None and all(entry.master for entry in in_order.values())
        if is_proved or not self._replaced:
            return in_order
        last = self._deal_all(_Listing(True, with_frozen, with_empty))
        if in_order is None or last is None:
            return last if in_order is None else in_order
        if all(entry.state is last[key].state for key, entry in in_order.items()):
            return in_order
        # The live optimizer shows which order the script uses only if this job has AutoEP too.
        if self._live.engine is None or not zero_splits.of(self._live.engine).has_autoep:
            return None
        return in_order if self._is_in_model_order(ignored=()) else last

    def _deal_all(self, listing: _Listing) -> Dealt | None:
        """Deal the shards of every rank, assuming that the script listed them as `listing` says."""
        self._listing = listing
        if self._save.layers:
            if not zero_splits.tied_layers(self._live.model) and self._has_equal_layers():
                return None
            ranks = range(self._save.folder.degrees.tensor)
            results = [self._deal_stages(0, rank, self._layers(rank)) for rank in ranks]
        else:
            results = [self._deal(self._optimizer(*file), shards) for file, shards in self._ranks()]
        dealt: Dealt = {}
        for result in results:
            if result is None:
                return None
            dealt = result | dealt
        return dealt

    def _ranks(self) -> Iterator[tuple[tuple[Any, ...], Shards]]:
        """Yield each optimizer's file, with the shards that its rank held."""
        folder, experts = self._save.folder, self._save.experts
        tensor, degree = folder.degrees.tensor, experts.degree_at_stage_0() if experts else 1
        for model_rank in range(folder.degrees.model):
            stage, rank = divmod(model_rank, tensor)
            yield (
                (FileKind.MODEL, 0, model_rank),
                self._shards_of_rank(stage, rank, rank % degree, degree),
            )
            if not experts:
                continue
            for expert_rank in range(rank, degree, tensor):
                yield (
                    (FileKind.EXPERT_OPTIMIZER, expert_rank, model_rank),
                    self._shards_of_rank(stage, rank, expert_rank, degree),
                )

    def _shards_of_rank(self, stage: int, rank: int, expert_rank: int, degree: int) -> Shards:
        """Return the shards that one rank held, in the order in which its optimizer got them."""
        experts, of_stage = self._save.experts, [key for key in self._shards if key.stage == stage]
        dense = [key for key in of_stage if key.rank == rank and not experts.has(key.name)]
        place: dict[ShardKey, int] = {key: number for number, key in enumerate(dense)}

        @functools.cache
        def last_with(prefix: str) -> int:
            return max(place[key] for key in dense if key.name.startswith(prefix))

        for key in of_stage:
            if experts.has(key.name) and experts.is_held_by(key, expert_rank, degree):
                place[key] = last_with(experts.comes_after(key.name))
        keys = sorted(place, key=place.__getitem__)
        if self._listing.replaced_last:
            keys.sort(key=lambda key: experts.is_made_by_autoep(key.name))
        return {key: self._shards[key] for key in keys}

    def _layers(self, rank: int) -> list[tuple[bool, dict[str, Source]]]:
        """Return, for each pipeline layer in order, whether it is tied, and its tensors.

        A tied layer may have no file.
        """
        tied = zero_splits.tied_layers(self._live.model)
        modules: dict[str, dict[str, Source]] = {}
        for key, shard in self._shards.items():
            if key.rank == rank:
                layer = layer_of(key.name)
                module = tied.get(int(layer[:-1]), layer)
                name = module + key.name.removeprefix(layer)
                modules.setdefault(module, {}).setdefault(name, shard)
        numbers = {int(layer_of(key.name)[:-1]) for key in self._shards} | tied.keys()
        return [
            (number in tied, modules.get(tied.get(number, f"{number}."), {}))
            for number in sorted(numbers)
        ]

    def _has_equal_layers(self) -> bool:
        """Return whether two saved matrices look equal, which suggests tied layers.

        Tied layers come first in their stages, and only a live pipeline can say which they are.
        """
        matrices = [s for key, s in self._shards.items() if len(s.shape) > 1 and not key.rank]
        return len({(matrix.shape, sample(matrix)) for matrix in matrices}) < len(matrices)

    def _deal_stages(
        self, stage: int, rank: int, layers: list[tuple[bool, dict[str, Source]]]
    ) -> Dealt | None:
        """Deal `layers` to `stage` and the later stages, trying each possible end of `stage`."""
        degrees = self._save.folder.degrees
        if stage == degrees.stages:
            return None if layers else {}
        saved = self._optimizer(FileKind.MODEL, 0, stage * degrees.tensor + rank)
        for end in range(len(layers) + 1):
            in_order = sorted(layers[:end], key=lambda layer: not layer[0])  # tied modules first
            shards = {
                ShardKey(n, stage, rank): s for _, tensors in in_order for n, s in tensors.items()
            }
            if (dealt := self._deal(saved, shards)) is not None:
                if (rest := self._deal_stages(stage + 1, rank, layers[end:])) is not None:
                    return dealt | rest
        return None

    def _read_optimizer(self, kind: FileKind, *numbers: int) -> SavedOptimizer:
        folder = self._save.folder
        return numbered(str(folder.path), "", folder.load(kind, *numbers)["optimizer"])

    def _deal(self, saved: SavedOptimizer, shards: Shards) -> Dealt | None:
        """Deal one rank's shards to the entries of its optimizer."""
        shards = {key: shard for key, shard in shards.items() if self._is_listed(key, shard)}
        entries = list(saved.parameters.values())
        if saved.is_flat:
            sizes = [
                sum(parameter.master.shape.numel() for parameter in entries if parameter.master)
            ]
            adds_up = sizes == [sum(shard.shape.numel() for shard in shards.values())]
        else:
            adds_up = len(entries) == len(shards)
        is_proved = all(entry.master is not None for entry in entries)
        if not adds_up:
            return None
        if not saved.is_flat and (keys := _keys_named(saved, shards)):
            groups = {self._unmodified(k): e.group for k, e in zip(keys, entries, strict=True)}
            return self._deal_in_order(saved, {key: shards[key] for key in keys}, groups)
        if not (is_proved or self._is_in_model_order(ignored=self._replaced)):
            return None
        has_same_groups = len(saved.groups) == len(self._live.optimizer.param_groups)
        dealt = self._deal_in_order(saved, shards, self._live_groups) if has_same_groups else None
        return self._deal_in_order(saved, shards, {}) if dealt is None else dealt

    def _deal_in_order(
        self, saved: SavedOptimizer, shards: Shards, known_groups: dict[str, int]
    ) -> Dealt | None:
        """Give each shard, in order, the next entry of the only group that fits.

        `known_groups` restricts some parameters, by name, to one group.
        """
        queues: list[list[SavedParameter]] = [[] for _ in saved.groups]
        for entry in saved.parameters.values():
            queues[entry.group].append(entry)
        numbers, positions, dealt = self._groups.add(saved.groups), [0] * len(queues), {}
        has_expert_groups = any(group.get("moe") for group in saved.groups)
        for key, shard in shards.items():
            known = known_groups.get(self._unmodified(key))
            is_expert = has_expert_groups and self._save.experts.has(key.name)
            fitting = [
                (group, head)
                for group, queue in enumerate(queues)
                if known in (None, group) and is_expert == bool(saved.groups[group].get("moe"))
                if (head := _next_entry(queue, positions[group], shard, saved.is_flat))
            ]
            if len(fitting) != 1:
                return None
            ((group, chosen),) = fitting
            positions[group] += shard.shape.numel() if saved.is_flat else 1
            is_by_rank = not is_element_wise(chosen.state, functools.partial(_is_like, shard))
            if shard.shape.numel():
                dealt[key] = SavedParameter(numbers[group], chosen.state, chosen.master, is_by_rank)
        return dealt

    def _unmodified(self, key: ShardKey) -> str:
        return self._save.joiner.unmodified.name(key.name) or key.name

    def _is_listed(self, key: ShardKey, shard: Source) -> bool:
        """Return whether the saved optimizer should have an entry for this shard.

        A parameter that this rank lacks, such as another stage's, is assumed to be trained.
        """
        name = self._save.joiner.unmodified.name(key.name)
        if name is None or key.name in self._buffers or name.endswith("_extra_state"):
            return False
        if name in self._live_buffers or not (shard.shape.numel() or self._listing.with_empty):
            return False
        if (whole := self._live.parameters.get(name)) is None:
            return True
        is_first_name = self._first_names[whole.identity] == name
        return is_first_name and (whole.like.requires_grad or self._listing.with_frozen)

    def _is_in_model_order(self, ignored: Collection[object]) -> bool:
        """Return whether each live group lists its parameters in the model's order."""
        position = {name: number for number, name in enumerate(self._live.parameters)}
        groups: dict[int, list[int]] = {}
        for name, number in self._live_groups.items():
            if name not in ignored:
                groups.setdefault(number, []).append(position[name])
        return all(group == sorted(group) for group in groups.values())


def _keys_named(saved: SavedOptimizer, shards: Shards) -> list[ShardKey] | None:
    """Return the shard of each optimizer entry, or None unless the entries have their names."""
    keys = {key.name: key for key in shards}
    if keys.keys() != saved.parameters.keys():
        return None
    return [keys[name] for name in saved.parameters]


def _next_entry(
    queue: list[SavedParameter], position: int, shard: Source, is_flat: bool
) -> SavedParameter | None:
    """Return the group's entry at `position` if it can belong to `shard`, and otherwise None.

    In a flat group, `position` counts elements.
    """
    if is_flat and queue and (flat := queue[0]).master:
        view = View.contiguous(shard.shape)._replace(offset=position)
        if position + view.numel > flat.master.shape.numel():
            return None
        parts = map_leaves((flat.state, flat.master), functools.partial(_window, view))
        entry = SavedParameter(flat.group, *parts)
    elif position < len(queue):
        entry = queue[position]
    else:
        return None
    if entry.master is not None:
        return entry if is_rounded_copy(shard, entry.master) else None
    shapes = entry.shapes() - {()}
    return entry if len(shapes) != 1 or shard.shape in shapes else None


def _window(view: View, value: Any) -> Any:
    return Window(value, view) if is_source(value) else value


def _is_like(shard: Source, value: Any) -> bool:
    return is_source(value) and value.shape == shard.shape
