"""`SavedOptimizer`, the common form that every format of optimizer state is read into."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.resuming.rank_buffers import RankBuffers
from paraminit.weights.checkpoint import load_error
from paraminit.weights.codes import read_box
from paraminit.weights.safe_unpickle import Inert, SavedTensor
from paraminit.weights.zero import ZeroSave

# The scalars in torch's optimizers that depend only on the number of steps. They are the same for
# every part of a parameter, unlike a norm such as Adafactor's `RMS`.
COUNTERS = ("step", "mu_product", "eta", "mu")
_NESTED = "__bnb_optimizer_quant_state__"
State = dict[str, Any]


class OtherJobError(WeightsError):
    """The checkpoint is of such a different model or optimizer that no loader could resume it."""


@dataclass
class SavedParameter:
    """One parameter that the saved optimizer had.

    Attributes:
        group: Its index in `SavedOptimizer.groups`.
        state: As in `optimizer.state`. Counters have their values, and other tensors are sources.
        master: The weight as the optimizer stepped it, where the model's copy is rounded.
        is_by_rank: Whether each rank had state of its own for it, which cannot be joined.
    """

    group: int
    state: State = field(default_factory=dict)
    master: Source | None = None
    is_by_rank: bool = False

    def shapes(self) -> set[torch.Size]:
        """Return the shapes of its tensors, without Adafactor's averages over rows and columns."""
        state = (value for key, value in self.state.items() if not key.endswith(("_row", "_col")))
        return {tensor.shape for tensor in (self.master, *state) if is_source(tensor)}


@dataclass
class SavedOptimizer:
    """One optimizer's state. Only headers and counters have been read.

    Attributes:
        label: The checkpoint's name in messages.
        layout: What saved it, such as "ZeRO-3 on 2 ranks".
        groups: Each group's settings.
        parameters: The parameters by name, or by number if the format has no names.
            `numbering.py` finds the names for those.
        kind: The name of the optimizer's class, if the format has it.
        engine: DeepSpeed's counts of steps, its scheduler's state and its loss scale.
        by_rank: State that is not element-wise, keyed by its rank and its `Slot.layout`.
        is_flat: Whether each numbered parameter stands for a whole group, flattened and joined.
        is_of_trainer: Whether transformers' `Trainer` wrote it.
        stage_0: The DeepSpeed save, if it is of ZeRO stage 0. `zero_stage_0.py` finds names in it.
        buffers: Each data-parallel rank's buffers, if the save has more than the first rank's.
    """

    label: str
    layout: str
    groups: list[dict[str, Any]]
    parameters: dict[Any, SavedParameter]
    kind: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    by_rank: dict[tuple[int, str], State] = field(default_factory=dict)
    is_flat: bool = False
    is_of_trainer: bool = False
    stage_0: ZeroSave | None = None
    buffers: RankBuffers | None = None


def is_source(value: object) -> TypeGuard[Source]:
    return isinstance(value, Source)


def is_element_wise(state: State, has_own_elements: Callable[[Any], bool]) -> bool:
    """Return whether `state` has only counters and moments, and so can be cut anywhere.

    `has_own_elements(value)` says whether `value` has one element per element of the parameter.
    """
    if "variance" in state:  # Adafactor has this for a flat tensor, and two factors for a matrix
        return False
    return all(
        key in COUNTERS or value is None or (has_own_elements(value) and _is_wide_float(value))
        for key, value in state.items()
    )


def _is_wide_float(tensor: Any) -> bool:
    """Return whether the dtype is a float of 16 bits or more.

    Narrower numbers are codes, which need the scale of their quantization block.
    """
    return (tensor.dtype.is_floating_point or tensor.dtype.is_complex) and tensor.dtype.itemsize > 1


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, with `change` applied to each leaf.

    Named tuples and `Counter`s count as leaves.
    """
    if isinstance(value, dict) and not isinstance(value, Counter):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def as_state(label: str, state: State) -> State:
    """Convert one parameter's state, as `load_inert` or a distributed checkpoint gave it.

    Counters are read now, and other tensors become sources.
    """
    return {
        key: with_values(label, value) if key in COUNTERS else _with_sources(label, value)
        for key, value in unnested(state).items()
    }


def unnested(state: State) -> State:
    """Return `state` with bitsandbytes' nested entries moved to the top level.

    bitsandbytes nests tensors in its state dict so that FSDP leaves them alone.
    """
    return {k: v for k, v in state.items() if k != _NESTED} | state.get(_NESTED, {})


def with_values(label: str, value: Any) -> Any:
    """Return `value` with its tensors read. Use it for settings and counters, which are small."""

    def read(leaf: Any) -> Any:
        return read_box(leaf, whole(leaf.shape), leaf.dtype) if is_source(leaf) else leaf

    return map_leaves(_with_sources(label, value), read)


def _with_sources(label: str, value: Any) -> Any:
    """Turn each unpickled tensor in `value` into a source, and refuse unknown objects."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, SavedTensor):
            return leaf.source()
        if not isinstance(leaf, Inert):
            return leaf
        if leaf.name == "collections.Counter":  # the milestones of MultiStepLR
            return Counter(*leaf.parts)
        raise load_error(
            label,
            f"its optimizer's state holds a {leaf.name}, and only plain values and tensors are "
            "read. Resume it with the code that saved it.",
        )

    return map_leaves(value, convert)
