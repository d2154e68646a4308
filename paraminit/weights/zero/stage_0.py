"""Find an expert's or a layer's file of another step in a save of ZeRO stage 0.

Those files have no step in them. In half precision the optimizers have master weights, though
without names, and each is one trained tensor or several joined. So each master must be made up,
from its start to its end, of tensors that the save has rounded. A sample of each is compared. In
float32 there are no masters, and nothing shows such a file.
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
    """Each of `tensors` has the name of its file, if that is an expert's or a layer's."""
    if not (folder.first.get("optimizer") or {}).keys() & {"fp32_groups", "fp32_groups_flat"}:
        return
    masters = _masters(folder)
    samples = [(file, _sample(each, each.dtype)) for file, each in tensors if each.shape.numel()]
    known = {sample for _, sample in samples}
    forms = {form for form, _ in known}
    found: set[tuple[_Form, bytes]] = set()
    lacking = [file for file, master in masters if not _is_made_of(master, forms, known, found)]
    if lacking:
        others = dict.fromkeys(file for file, sample in samples if file and sample not in found)
        which = f" These have other values: {', '.join([*others][:4])}." if others else ""
        raise folder.refuse(
            f"no file has the weights that the optimizer in {lacking[0]} trains, so a file is "
            f"missing or they are from different saves.{which} Copy them again."
        )


def _masters(folder: Folder) -> Iterator[tuple[str, Source]]:
    for kind in (FileKind.MODEL, FileKind.EXPERT_OPTIMIZER):
        for numbers, file in folder.files[kind].items():
            own = folder.load(kind, *numbers).get("optimizer") or {}
            by_parameter = [master for group in own.get("fp32_groups", ()) for master in group]
            for master in own.get("fp32_groups_flat", by_parameter):
                yield file.path.name, master.source()


def _is_made_of(
    master: Source,
    forms: set[_Form],
    known: set[tuple[_Form, bytes]],
    found: set[tuple[_Form, bytes]],
) -> bool:
    """Adds the samples that fit to `found`. Constant tensors fit in several ways."""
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
                found.add(sample)
                starts += {stop} - tried
                tried.add(stop)
    return end in tried


def _sample(source: Source, dtype: torch.dtype) -> tuple[_Form, bytes]:
    return (source.shape, dtype), read_sample(source.shape, dtype, source.read)
