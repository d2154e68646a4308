"""Decide what happens to the files that are already in the target folder.

A conversion lists the files that it writes, with their checksums, in the header of its weights. The
next conversion removes the listed files that are unchanged. So an earlier model's tokenizer is
removed with its weights, and a file that the user put there stays.
"""

import contextlib
import json
import zlib
from collections.abc import Mapping, Set
from pathlib import Path

from paraminit.converting import configs
from paraminit.converting.companions import CompanionKind, files_in, kind_of, superseded_in_target
from paraminit.converting.report import ConversionReport, listed
from paraminit.errors import WeightsError
from paraminit.saving.contents import ADAPTER
from paraminit.saving.files import SUFFIX
from paraminit.weights.files import File
from paraminit.weights.folders import (
    ADAPTER_CONFIG,
    ADAPTER_NAMES,
    CONFIG,
    INDEX,
    MODEL_NAMES,
    read_index,
    read_json,
)
from paraminit.weights.safetensors import read_safetensors

_HEADER_KEY = "paraminit.converted_files"


class OutputFolder:
    """The target folder of one conversion.

    `files` are the companions to write, and `own` names those that were read from the target folder
    itself. `is_in_place` says that the source lies in this folder.
    """

    def __init__(
        self,
        stem: str,
        keys: Set[str],
        files: Mapping[str, bytes],
        own: set[str],
        is_in_place: bool,
        is_merge: bool,
        report: ConversionReport,
    ) -> None:
        self._stem, self._keys, self._files, self._already_there = stem, keys, files, own
        self._is_in_place, self._report = is_in_place, report
        self._is_merge = is_merge

    def header(self) -> dict[str, str]:
        """Return the header entry that lists the checksums of the companions that are written."""
        sums = {
            name: zlib.crc32(data)
            for name, data in self._files.items()
            if name not in self._already_there
        }
        return {_HEADER_KEY: json.dumps(sums)} if sums else {}

    def outdated(self, folder: Path) -> list[str]:
        """Return the files to remove. Raise if the folder would still mix two models."""
        present = [name for name in files_in(folder) if name not in self._files]
        removed = set(superseded_in_target(list(files_in(folder)), self._files))
        if not self._is_in_place:  # in place, the other files belong to the source
            sums = self._earlier_conversion(folder)
            written = (name for name in present if name in sums)
            removed |= {n for n in written if zlib.crc32((folder / n).read_bytes()) == sums[n]}
        if not self._is_in_place or self._is_merge:  # a merged adapter must not apply again
            self._check_other_weights(folder, [name for name in present if name not in removed])
        self._check_other_companions(folder, [name for name in present if name not in removed])
        self._report.add("Removed, as the earlier model's", sorted(removed))
        return sorted(removed)

    def check_holds_no_other_model(self, folder: Path) -> None:
        if (old_keys := self._old_keys(folder)) and old_keys.isdisjoint(self._keys):
            raise FileExistsError(
                f"{folder} holds another model, whose weights would be replaced. Convert into "
                "another folder."
            )

    def _earlier_conversion(self, folder: Path) -> dict[str, int]:
        """Return the checksums that an earlier conversion recorded, by file name."""
        with contextlib.suppress(WeightsError, LookupError, TypeError, ValueError):
            name = self._stem + SUFFIX
            if not (folder / name).exists():
                name = next(iter(read_index(folder / (name + INDEX))))
            return dict(json.loads(read_safetensors(File(folder / name)).metadata[_HEADER_KEY]))
        return {}

    def _check_other_weights(self, folder: Path, staying: list[str]) -> None:
        """Raise if a remaining file would be loaded with the new weights, or instead of them."""
        ours = (self._stem + SUFFIX, self._stem + SUFFIX + INDEX)
        weights = (*MODEL_NAMES, *ADAPTER_NAMES, ADAPTER_CONFIG)
        others = [name for name in staying if name in weights and name not in ours]
        if self._stem != ADAPTER and not set(others) & {*ADAPTER_NAMES, ADAPTER_CONFIG}:
            # `from_pretrained` prefers the new file to a pickle, so a pickle does no harm.
            others = [name for name in others if ".bin" not in name]
        if others:
            raise FileExistsError(
                f"{folder} has {listed(others)}, which would be loaded together with the new "
                "weights, or in their place. Convert into another folder."
            )

    def _check_other_companions(self, folder: Path, staying: list[str]) -> None:
        """Raise if a remaining config or tokenizer may belong to the weights that are replaced."""
        left = [
            name
            for name in staying
            if kind_of(name) not in (CompanionKind.OTHER, CompanionKind.NOT_A_COMPANION)
        ]
        if not (left and (old_keys := self._old_keys(folder))):
            self._report.add("Kept, from before", left)
        elif self._is_another_model(folder, old_keys):
            raise FileExistsError(
                f"{folder} holds another model, and nothing would replace its {listed(left)}. "
                "Remove these files, or convert into another folder."
            )
        elif not self._is_in_place:
            raise FileExistsError(
                f"{folder} holds earlier weights, and its {listed(left)} did not come with the new "
                f"ones. If these files are right for both, pass --model {folder}. Otherwise remove "
                "them, or convert into another folder."
            )

    def _old_keys(self, folder: Path) -> set[str]:
        with contextlib.suppress(WeightsError):
            if (path := folder / (self._stem + SUFFIX)).exists():
                return set(read_safetensors(File(path)).tensors)
            return {key for keys in read_index(Path(f"{path}{INDEX}")).values() for key in keys}
        return set()

    def _is_another_model(self, folder: Path, old_keys: set[str]) -> bool:
        if CONFIG not in self._files or not (folder / CONFIG).is_file():
            return old_keys.isdisjoint(self._keys) and not self._already_there
        try:
            old = read_json(folder / CONFIG)
        except WeightsError:
            return True
        return not (
            self._already_there or configs.are_of_one_model(old, json.loads(self._files[CONFIG]))
        )
