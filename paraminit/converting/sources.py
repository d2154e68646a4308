"""Open a checkpoint, and reduce it to the model's tensors under the names that the user wants.

A trainer's save has the model's state dict in a nested dict, beside the optimizer's state and some
counters. A tensor's *section* is the path of dicts that leads to it. Sections tell the weights from
the rest, which the tensors' names alone cannot.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from paraminit.base.source import Source
from paraminit.converting.report import ConversionReport, listed
from paraminit.errors import WeightsError
from paraminit.loading.rename import renamed
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error
from paraminit.weights.nesting import HOLDERS
from paraminit.weights.opening import open_as_saved
from paraminit.weights.quantized import dequantized

Tensors: TypeAlias = dict[str, Source]
# A name or a compiled pattern, and what takes its place. None leaves the tensors out.
Rules: TypeAlias = Mapping[Any, str | None]
# The entries of a Lightning checkpoint that may have tensors, but never weights.
_OF_LIGHTNING = ("loops.", "lr_schedulers.", "hyper_parameters.", "datamodule_hyper_parameters.")


class Opened(NamedTuple):
    """A checkpoint's weights.

    Attributes:
        folder: Where its files are.
        adapter_beside: The file of an adapter that lies beside a model's weights.
        rules_used: The rename rules that applied to some tensor.
        has_inferred_shapes: Whether whole shapes are not saved, but added up from the shards.
        may_lack_files: Whether nothing shows that the last rank's file is there.
    """

    label: str
    tensors: Tensors
    folder: Path
    adapter_beside: Path | None
    rules_used: set[Any]
    has_inferred_shapes: bool
    may_lack_files: bool

    @property
    def is_one_file(self) -> bool:
        return Path(self.label).expanduser().is_file()


def open_source(
    name: str, rules: Rules, dtype: torch.dtype | None, report: ConversionReport
) -> Opened:
    """Open the checkpoint `name`, leave out all but its weights, and apply the rename `rules`.

    Quantized weights are dequantized to `dtype`, or else to the dtype of the other weights.
    """
    (saved,) = open_as_saved(name)
    assert saved.folder is not None
    report.add("Left out, as optimizer state", sorted(saved.optimizer))
    report.add("Left out, as extra state that is not a tensor", saved.extra_state)
    of_trainer = _trainer_state(saved)
    report.add("Left out, as trainer state", of_trainer)
    weights = {key: source for key, source in saved.weights().items() if key not in of_trainer}
    plain = dequantized(dataclasses.replace(saved, tensors=weights, optimizer=set()), dtype)
    report.lines += plain.notes
    report.add(
        "Left out, as part of the quantization", (k for k in weights if k not in plain.tensors)
    )

    section = _only_section(saved, weights)
    tensors = with_names(name, plain.tensors, lambda key: plain_name(key.removeprefix(section)))
    rules_used = {old for old in rules if any(_applies(old, key) for key in tensors)}
    new_names = _new_names(Checkpoint(name, tensors), rules)
    report.add("Left out, as --rename asks", (key for key in tensors if key not in new_names))
    # --rename may have left out all sections but one, for example by dropping an average of the
    # weights. The remaining section's prefix is then removed too.
    chosen = "" if section else _only_section(saved, new_names)
    tensors = {new.removeprefix(chosen): tensors[key] for key, new in new_names.items()}
    _check_has_values(name, tensors)
    return Opened(
        name,
        tensors,
        saved.folder,
        saved.adapter,
        rules_used,
        saved.has_inferred_shapes,
        saved.may_lack_files,
    )


def with_names(label: str, tensors: Tensors, name_of: Callable[[str], str]) -> Tensors:
    """Return `tensors` renamed by `name_of`. Raise if two would get the same name."""
    keys: dict[str, str] = {}
    for key in tensors:
        if (other := keys.setdefault(name := name_of(key), key)) != key:
            raise load_error(
                label, f"{other} and {key} would both be {name}. Change one with --rename."
            )
    return {name: tensors[key] for name, key in keys.items()}


def usual_dtype(tensors: Iterable[Source | torch.Tensor]) -> torch.dtype:
    """Return the floating dtype with the most elements. 8-bit floats do not count."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] += tensor.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _trainer_state(saved: Checkpoint) -> dict[str, None]:
    """Return the keys in sections with only scalars and integers: steps, scores, random states."""
    sections = {key: saved.sections.get(key, "") for key in saved.weights()}
    is_lightning = "state_dict." in sections.values()
    with_weights = {
        section
        for key, section in sections.items()
        if _may_be_weight(saved.tensors[key])
        and not (is_lightning and section.startswith(_OF_LIGHTNING))
    }
    has_holder = any(path and HOLDERS.issuperset(path.split(".")[:-1]) for path in with_weights)
    if not with_weights or not (len(with_weights) == 1 or has_holder or saved.optimizer):
        return {}
    return dict.fromkeys(key for key, section in sections.items() if section not in with_weights)


def _may_be_weight(source: Source) -> bool:
    return len(source.shape) > 1 or (source.dtype.is_floating_point and source.shape.numel() > 1)


def _only_section(saved: Checkpoint, keys: Collection[str]) -> str:
    """Return the section that all `keys` are in, or "" if there are several."""
    sections = {saved.sections.get(key, "") for key in keys}
    return sections.pop() if len(sections) == 1 else ""


def _applies(old: str | re.Pattern[str], key: str) -> bool:
    """Return whether a rename rule for `old` matches `key`."""
    if isinstance(old, re.Pattern):
        return bool(old.search(key))
    return not old.strip(".") or f".{old.strip('.')}." in f".{key}."


def _new_names(checkpoint: Checkpoint, rules: Rules) -> dict[str, str]:
    try:
        return {key: name for name, key in renamed(checkpoint, rules).items()}
    except WeightsError as error:
        raise WeightsError(str(error).replace("rename=", "--rename")) from None


def _check_has_values(label: str, tensors: Tensors) -> None:
    if not tensors:
        raise load_error(label, "it has no weights to write.")
    if flat := [key for key in tensors if key.endswith("_flat_param")]:
        raise load_error(
            label,
            f"{flat[0]} is one rank's part of FSDP1's flat parameter, and nothing says which "
            "weights it holds. Load it under FSDP1, and save a full or a sharded state dict.",
        )
    if emptied := [
        k for k, source in tensors.items() if source.shape == (0,) and k.endswith("weight")
    ]:
        raise load_error(
            label,
            f"these weights are empty, as ZeRO-3 leaves them in a state dict that is not gathered: "
            f"{listed(emptied)}. Convert the folder that save_checkpoint wrote.",
        )
