"""Put together what pipeline stages know of their model, besides its tensors.

Stages cannot share memory, so each end of a pipeline has its own copy of a tied embedding. The
whole model would store that weight once.
"""

from collections.abc import Mapping
from typing import NamedTuple

from paraminit.errors import RankMismatchError


class Tied(NamedTuple):
    """A stored tensor that the model declares to be part of a tie."""

    source: str
    """The name that the other names of the tie point to."""
    is_source: bool


class PipelineStage(NamedTuple):
    config: str = ""
    parameter_sizes: Mapping[str, int] = {}
    tied: Mapping[str, Tied] = {}
    """By the key that each is stored under."""


def check_configs(stages: Mapping[int, PipelineStage]) -> None:
    """`stages` has the first rank of each stage as its key."""
    (first, expected), *others = stages.items()
    for rank, stage in others:
        if stage.config != expected.config:
            raise RankMismatchError(
                f"Ranks {first} and {rank} have different tensors and different configs, so they "
                "do not hold one model. Give every pipeline stage the config of the whole model."
            )


def count_parameters(stages: Mapping[int, PipelineStage]) -> int:
    sizes = {name: n for stage in stages.values() for name, n in stage.parameter_sizes.items()}
    return sum(sizes.values())


def ties_across(stages: Mapping[int, PipelineStage]) -> dict[str, str]:
    """For each key that should repeat a tensor of another stage, the key of that tensor."""
    tied = {key: tie for stage in stages.values() for key, tie in stage.tied.items()}
    sources = {tie.source: key for key, tie in tied.items() if tie.is_source}
    pairs = {key: sources[tie.source] for key, tie in tied.items() if tie.source in sources}
    return {
        key: source
        for key, source in pairs.items()
        if not any(key in stage.tied and source in stage.tied for stage in stages.values())
    }
