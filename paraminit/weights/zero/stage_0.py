"""Detect an expert's or a layer's file from another training step, in a save of ZeRO stage 0.

Those files do not record their step. In half precision the optimizers have master weights, though
without names. Each master is one trained tensor, or several concatenated. So each master must be
covered, from its start to its end, by saved tensors that equal it after rounding. Only a sample of
each tensor is compared. In float32 there are no masters, so such a file cannot be detected.
"""

from collections.abc import Iterator, Sequence

import torch

from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.weights.identity import read_sample
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.shards import Window

_Form = tuple[torch.Size, torch.dtype]


def check_masters(folder: Folder, tensors: Sequence[tuple[str | None, Source]]) -> None:
    """Raise if the saved `tensors` do not make up each of the optimizers' masters.

    Each tensor is paired with the name of its file if that is an expert's or a layer's, else None.
    """
    if not (folder.first.get("optimizer") or {}).keys() & {"fp32_groups", "fp32_groups_flat"}:
        return
    masters = _masters(folder)
    samples = [
        (file, _sample(tensor, tensor.dtype)) for file, tensor in tensors if tensor.shape.numel()
    ]
    known = {sample for _, sample in samples}
    forms = {form for form, _ in known}
    matched: set[tuple[_Form, bytes]] = set()
    lacking = [file for file, master in masters if not _is_made_of(master, forms, known, matched)]
    if lacking:
        others = dict.fromkeys(file for file, sample in samples if file and sample not in matched)
        which = f" These have other values: {', '.join([*others][:4])}." if others else ""
        raise folder.load_error(
            f"no file has the weights that the optimizer in {lacking[0]} trains, so a file is "
            f"missing or they are from different saves.{which} Copy them again."
        )


def _masters(folder: Folder) -> Iterator[tuple[str, Source]]:
    """Yield each master, with the name of its file."""
    for kind in (FileKind.MODEL, FileKind.EXPERT_OPTIMIZER):
        for numbers, file in folder.files[kind].items():
            optimizer = folder.load(kind, *numbers).get("optimizer") or {}
            by_parameter = [
                master for group in optimizer.get("fp32_groups", ()) for master in group
            ]
            for master in optimizer.get("fp32_groups_flat", by_parameter):
                yield file.path.name, master.source()


def _is_made_of(
    master: Source,
    forms: set[_Form],
    known: set[tuple[_Form, bytes]],
    matched: set[tuple[_Form, bytes]],
) -> bool:
    """Return whether `master` is a concatenation of tensors whose samples are `known`.

    This searches over start offsets, because constant tensors fit in several ways. Each sample that
    fits is added to `matched`.
    """
    end, starts, tried = master.shape.numel(), [0], {0}
    while starts and end not in tried:
        start = starts.pop()
        for shape, dtype in forms:
            if (stop := start + shape.numel()) > end:
                continue
            # A master of several dimensions is one parameter, or AutoEP's stack of experts.
            if len(master.shape) > 1 and shape not in (master.shape, (1, *master.shape[1:])):
                continue
            window = Window(master, View.contiguous(shape)._replace(offset=start))
            if (sample := _sample(window, dtype)) in known:
                matched.add(sample)
                starts += {stop} - tried
                tried.add(stop)
    return end in tried


def _sample(source: Source, dtype: torch.dtype) -> tuple[_Form, bytes]:
    return (source.shape, dtype), read_sample(source.shape, dtype, source.read)
