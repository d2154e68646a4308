"""Combine what pipeline stages know about their model: its config, its size and its ties.

Stages cannot share memory, so each end of a pipeline has its own copy of a tied embedding. The
whole model would save that weight once.
"""

from collections.abc import Mapping
from typing import NamedTuple

from paraminit.errors import RankMismatchError


class Tied(NamedTuple):
    """A saved tensor that the model declares to be part of a tie."""

    source: str
    """The name that the other names of the tie point to."""
    is_source: bool


class PipelineStage(NamedTuple):
    """One stage's description of the model. Without a pipeline, the whole model is one stage."""

    config: str = ""
    parameter_sizes: Mapping[str, int] = {}
    tied: Mapping[str, Tied] = {}
    """The tied tensors, by the key that each is saved under."""


def check_configs(stages: Mapping[int, PipelineStage]) -> None:
    """Raise unless all stages have one config. `stages` is keyed by each stage's first rank."""
    (first, expected), *others = stages.items()
    for rank, stage in others:
        if stage.config != expected.config:
            raise RankMismatchError(
                f"Ranks {first} and {rank} have different tensors and different configs, so they "
                "do not hold one model. Give every pipeline stage the config of the whole model."
            )


def count_parameters(stages: Mapping[int, PipelineStage]) -> int:
    """Return the number of parameter elements in all stages, counting each name once."""
    sizes = {name: n for stage in stages.values() for name, n in stage.parameter_sizes.items()}
    return sum(sizes.values())


def ties_across(stages: Mapping[int, PipelineStage]) -> dict[str, str]:
    """Map each key that is tied to a tensor of another stage to that tensor's key."""
    tied = {key: tie for stage in stages.values() for key, tie in stage.tied.items()}
    sources = {tie.source: key for key, tie in tied.items() if tie.is_source}
    pairs = {key: sources[tie.source] for key, tie in tied.items() if tie.source in sources}
    return {
        key: source
        for key, source in pairs.items()
        if not any(key in stage.tied and source in stage.tied for stage in stages.values())
    }
