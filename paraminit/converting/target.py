"""What becomes of the files that are in the target folder already.

A conversion lists the files that it writes, with their checksums, in the header of its weights.
The next one removes those that are still as they were. So an earlier model's tokenizer leaves with
its weights, and a file that the user put there stays.
"""

import contextlib
import json
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path

from paraminit.converting import configs
from paraminit.converting.companions import Kind, files_in, kind_of, superseded
from paraminit.converting.homes import ADAPTER_CONFIG
from paraminit.converting.report import Report, listed
from paraminit.errors import WeightsError
from paraminit.saving.contents import ADAPTER
from paraminit.saving.files import SUFFIX
from paraminit.weights.files import File
from paraminit.weights.folders import (
    ADAPTER_NAMES,
    CONFIG,
    INDEX,
    MODEL_NAMES,
    read_index,
    read_json,
)
from paraminit.weights.safetensors import read_safetensors

_HEADER_KEY = "paraminit.converted_files"


class Target:
    """`files` are to be written, and `own` are those that were read from the folder itself."""

    def __init__(
        self,
        stem: str,
        files: Mapping[str, bytes],
        own: set[str],
        is_in_place: bool,
        report: Report,
    ) -> None:
        self._stem, self._files, self._own = stem, files, own
        self._is_in_place, self._report = is_in_place, report

    def header(self) -> dict[str, str]:
        sums = {
            name: zlib.crc32(data) for name, data in self._files.items() if name not in self._own
        }
        return {_HEADER_KEY: json.dumps(sums)} if sums else {}

    def outdated(self, folder: Path) -> list[str]:
        """The files to remove. Raises if the folder would be a mixture all the same."""
        present = [name for name in files_in(folder) if name not in self._files]
        sums = self._earlier_conversion(folder)
        removed = {
            *superseded(present, self._files),
            *(n for n in present if n in sums and zlib.crc32((folder / n).read_bytes()) == sums[n]),
        }
        if self._is_in_place:  # what else is there belongs to the source
            removed = set(superseded(present, self._files))
        else:
            self._check_is_one_model(folder, [name for name in present if name not in removed])
        self._report.add("Removed, as the earlier model's", sorted(removed))
        return sorted(removed)

    def _earlier_conversion(self, folder: Path) -> dict[str, int]:
        with contextlib.suppress(WeightsError, LookupError, TypeError, ValueError):
            name = self._stem + SUFFIX
            if not (folder / name).exists():
                name = next(iter(read_index(folder / (name + INDEX))))
            return dict(json.loads(read_safetensors(File(folder / name)).metadata[_HEADER_KEY]))
        return {}

    def _check_is_one_model(self, folder: Path, staying: list[str]) -> None:
        ours = (self._stem + SUFFIX, self._stem + SUFFIX + INDEX)
        weights = (*MODEL_NAMES, *ADAPTER_NAMES, ADAPTER_CONFIG)
        others = [name for name in staying if name in weights and name not in ours]
        if self._stem != ADAPTER and not set(others) & {*ADAPTER_NAMES, ADAPTER_CONFIG}:
            # `from_pretrained` prefers the new file to a pickle, so that one does no harm.
            others = [name for name in others if ".bin" not in name]
        if others:
            raise FileExistsError(
                f"{folder} has {listed(others)}, which would be loaded together with the new "
                "weights, or in their place. Convert into another folder."
            )
        kept = [name for name in staying if kind_of(name) not in (Kind.OTHER, Kind.NOT_A_COMPANION)]
        if kept and any((folder / name).exists() for name in ours):
            if self._replaces_another_model(folder):
                raise FileExistsError(
                    f"{folder} holds another model, and nothing would replace its {listed(kept)}. "
                    "Remove these files, or convert into another folder."
                )
            warnings.warn(
                f"{folder} keeps {listed(kept)}, which did not come with the new weights.",
                stacklevel=1,
            )
        else:
            self._report.add("Kept, from before", kept)

    def _replaces_another_model(self, folder: Path) -> bool:
        if CONFIG not in self._files or not (folder / CONFIG).is_file():
            return False
        try:
            old = read_json(folder / CONFIG)
        except WeightsError:
            return True
        return not configs.are_of_one_model(old, json.loads(self._files[CONFIG]))
