"""Join the optimizers of DeepSpeed's model-parallel ranks into one for the unmodified model."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from paraminit.base.source import Source
from paraminit.resuming import settings
from paraminit.resuming.saved import SavedParameter, is_source, with_values
from paraminit.weights.zero import ZeroSave
from paraminit.weights.zero.shards import ShardKey


class Groups:
    """The settings of all ranks' parameter groups, beginning with the first rank's in order.

    DeepSpeed drops a group that a pipeline stage has no parameters for, so the numbers may differ.
    """

    def __init__(self, save: ZeroSave) -> None:
        self._save, self.settings = save, list[dict[str, Any]]()

    def add(self, of_rank: list[dict[str, Any]]) -> list[int]:
        """Add one rank's groups, and return their numbers among the groups of all ranks."""
        if not self.settings:
            self.settings += of_rank
        numbers = []
        for local_number, group in enumerate(of_rank):
            equal = [
                number for number, known in enumerate(self.settings) if _are_equal(group, known)
            ]
            if not equal:
                self._check_has_one_scheduler()
                equal = [len(self.settings)]
                self.settings.append(group)
            numbers.append(local_number if local_number in equal else equal[0])
        return numbers

    def _check_has_one_scheduler(self) -> None:
        """Raise if the ranks saved different schedulers.

        Only the first rank's scheduler is restored, and it has no rate for a group that its rank
        lacks.
        """
        folder = self._save.folder
        states = (folder.model(rank).get("lr_scheduler") for rank in range(folder.degrees.model))
        first, *others = with_values(str(folder.path), list(states))
        if any(not _are_equal(first or {}, other or {}) for other in others):
            raise folder.load_error(
                "its stages have different optimizer groups and schedulers, which cannot be made "
                "into one. Resume on the layout that saved it, with the engine's load_checkpoint."
            )


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        settings.is_same(value, second[key]) for key, value in first.items()
    )


def joined(save: ZeroSave, shards: Mapping[ShardKey, SavedParameter]) -> dict[str, SavedParameter]:
    """Join each parameter's shards, and return the results by the unmodified model's names."""
    by_name: dict[str, dict[ShardKey, SavedParameter]] = defaultdict(dict)
    for key, shard in shards.items():
        if name := save.joiner.unmodified.name(key.name):
            by_name[name][key] = shard
    return {name: _joined_parameter(save, name, parts) for name, parts in by_name.items()}


def _joined_parameter(
    save: ZeroSave, name: str, shards: dict[ShardKey, SavedParameter]
) -> SavedParameter:
    first, *others = shards.values()
    if not save.is_split:
        return first

    def join(sources: Mapping[ShardKey, Any]) -> Source:
        return save.joiner.join(sources)[name]

    whole = SavedParameter(first.group, is_by_rank=any(s.is_by_rank for s in shards.values()))
    if first.master is not None:
        whole.master = join({key: shard.master for key, shard in shards.items()})
    if whole.is_by_rank:
        return whole
    for other in others:
        if not _are_equal(_counters(first), _counters(other)):
            raise save.folder.load_error(
                f"the ranks' optimizers differ in their steps for {name}, so its files are from "
                "different saves. Copy them again."
            )
    for key, value in first.state.items():
        parts = {shard_key: shard.state[key] for shard_key, shard in shards.items()}
        whole.state[key] = join(parts) if is_source(value) else value
    return whole


def _counters(shard: SavedParameter) -> dict[str, Any]:
    return {key: None if is_source(value) else value for key, value in shard.state.items()}
