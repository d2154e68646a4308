"""Collect the files beside the weights: configs, tokenizers, processors and a model's own code.

They may come from several folders, in this order: the named model's, the checkpoint's, and the
adapter's. A later folder was nearer to the training, so its files win. A tokenizer is several files
that only work together, so it is replaced as a whole.
"""

import contextlib
import enum
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from paraminit.converting.report import ConversionReport
from paraminit.errors import WeightsError
from paraminit.weights.folders import ADAPTER_CONFIG, CONFIG, read_json

GENERATION_CONFIG = "generation_config.json"
# The files to download for a model on the Hub.
_ENDINGS = "json txt jinja py model model.v* spm tiktoken codes tokenizer vocab bpe"
PATTERNS = [f"*.{ending}" for ending in _ENDINGS.split()]
# Companions are kept in memory. A larger file with an unknown name is data, and not a setting.
_MAX_OTHER_BYTES = 64 << 20


class CompanionKind(enum.Enum):
    """A file is of the first kind whose pattern its path matches."""

    NOT_A_COMPANION = (
        r"(.*/)?\..*|.*\.index(\.\w+)?\.json|trainer_state\.json|\w+_results\.json"
        r"|zero_to_(fp32|torch)\.py"
        r"|(ds|deepspeed|fsdp|quant|quantize|quantization|hf_quant)_config\.json"
        r"|(training_)?args\.json"
    )
    CONFIG = r"(adapter_|generation_)?config\.json"
    TEMPLATE = r"chat_template\.jinja|additional_chat_templates/.*\.jinja"
    PROCESSOR_TEMPLATE = r"chat_template\.json"
    PROCESSOR = r"processor_config\.json"
    PART_OF_PROCESSOR = (
        r"\w*preprocessor_config\.json|audio_tokenizer_config\.json|\w+_tokenizer/.*"
    )
    TOKENIZER = (
        r"(tokenizer(_config|\.[\d.]+)?|special_tokens_map|added_tokens|tekken|normalizer|emoji"
        r"|byte_maps|word_shape|word_pronunciation|\w*vocab[\w-]*)\.json|(vocab|merges|dict)\.txt"
        r"|[^/]*\.(model(\.v\d+)?|spm|tiktoken|codes|tokenizer|vocab|bpe)"
    )
    # The numbered folders are sentence-transformers' layers after the model.
    OTHER = r"[^/]*\.(json|txt|jinja|py)|\d+_[A-Z]\w+/.*"


# Names that only a tokenizer has. A `label_vocab.json` or an `xgboost.model` is no proof.
_OF_EVERY_TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"}
# The files that transformers would read together with another tokenizer's files.
_READ_WITH_A_TOKENIZER = re.compile(
    r"(tokenizer(_config|\.[\d.]+)?|special_tokens_map|added_tokens|tekken|vocab)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model(\.v\d+)?"
)
# A new file of each kind replaces the old files of these kinds.
_REPLACES = {
    CompanionKind.TOKENIZER: {CompanionKind.TOKENIZER, CompanionKind.TEMPLATE},
    CompanionKind.TEMPLATE: {CompanionKind.TEMPLATE, CompanionKind.PROCESSOR_TEMPLATE},
    CompanionKind.PROCESSOR: {CompanionKind.PART_OF_PROCESSOR},
}
PROCESSOR = "processor_config.json"
# A processor's config may hold these parts itself, and then their own files are not read.
_PARTS_OF_PROCESSOR = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_SUBFOLDER = re.compile(r"additional_chat_templates|\w+_tokenizer|\d+_[A-Z]\w+")


def kind_of(name: str) -> CompanionKind:
    return next(
        (kind for kind in CompanionKind if re.fullmatch(kind.value, name)),
        CompanionKind.NOT_A_COMPANION,
    )


def files_in(folder: Path) -> Iterator[str]:
    """Yield the relative paths of the folder's files, and of those in subfolders that are read."""
    for path in sorted(folder.iterdir()):
        inner = sorted(path.rglob("*")) if _SUBFOLDER.fullmatch(path.name) else []
        yield from (p.relative_to(folder).as_posix() for p in (path, *inner) if p.is_file())


def superseded(old: Iterable[str], new: Collection[str]) -> list[str]:
    """Return the `old` files that would mix with a tokenizer or processor in the `new` files."""
    new_kinds = {kind_of(name) for name in new}
    if _OF_EVERY_TOKENIZER.isdisjoint(new):
        new_kinds.discard(CompanionKind.TOKENIZER)
    kinds = {kind for new_kind in new_kinds for kind in _REPLACES.get(new_kind, ())}
    return [name for name in old if name not in new and kind_of(name) in kinds]


def superseded_in_target(old: Collection[str], new: Collection[str]) -> list[str]:
    """Return the `superseded` files that may be deleted from the target folder.

    Since they are deleted, a name that merely looks like a tokenizer's is not enough.
    """
    has_tokenizer = not _OF_EVERY_TOKENIZER.isdisjoint(old)
    return [
        name
        for name in superseded(old, new)
        if kind_of(name) is not CompanionKind.TOKENIZER
        or (has_tokenizer and _READ_WITH_A_TOKENIZER.fullmatch(name))
    ]


def added_token_ids(folder: Path) -> set[int]:
    """Return the ids of the added tokens that the folder's tokenizer files list."""
    ids: set[int] = set()
    with contextlib.suppress(WeightsError, LookupError, TypeError):
        ids.update(token["id"] for token in read_json(folder / "tokenizer.json")["added_tokens"])
    with contextlib.suppress(WeightsError):
        ids.update(read_json(folder / "added_tokens.json").values())
    return ids


class Companions:
    """The files to copy. `paths` maps each name in the new folder to the file's current path."""

    def __init__(self, report: ConversionReport) -> None:
        self.paths: dict[str, Path] = {}
        self._report = report

    def add(self, folder: Path, without: Collection[str] = ()) -> None:
        """Add a folder's files, except `without`. They replace the files that were added before."""
        kinds = {name: kind_of(name) for name in files_in(folder)}
        # A folder without a config is not a model's, and may contain anything.
        is_model = CONFIG in kinds or ADAPTER_CONFIG in kinds
        if not (is_model or "tokenizer_config.json" in kinds or "trainer_state.json" in kinds):
            kinds = {name: kind for name, kind in kinds.items() if _is_unmistakable(name)}
        new = {
            name: folder / name
            for name, kind in kinds.items()
            if kind is not CompanionKind.NOT_A_COMPANION and name not in without
            if kind is not CompanionKind.OTHER or (is_model and _is_small(folder / name))
        }
        skipped = (name for name in kinds if name not in new and not _is_weights(name))
        self._report.add(f"Not copied from {folder}", skipped)
        mixed = superseded(self.paths, new)
        self._report.add(f"Not copied, as {folder} has its own tokenizer or processor", mixed)
        self.paths = {name: path for name, path in self.paths.items() if name not in mixed} | new

    def processor_without_outdated_parts(self) -> dict[str, Any] | None:
        """Return the processor's config without the parts that a later folder has a file for.

        Return None if there are no such parts.
        """
        if (path := self.paths.get(PROCESSOR)) is None:
            return None
        newer = (n for n in _PARTS_OF_PROCESSOR if self.paths.get(n, path).parent != path.parent)
        if not (keys := {key for name in newer for key in _PARTS_OF_PROCESSOR[name]}):
            return None
        return {key: value for key, value in read_json(path).items() if key not in keys}


def _is_unmistakable(name: str) -> bool:
    return name.startswith(("tokenizer.", "chat_template.")) or "processor_config." in name


def _is_small(path: Path) -> bool:
    return path.stat().st_size <= _MAX_OTHER_BYTES


def _is_weights(name: str) -> bool:
    """Return whether the file is hidden, or is named like the weights that were read."""
    usual = (
        "model",
        "adapter_model",
        "pytorch_model",
        "diffusion_pytorch_model",
        "shard-",
        "_",
        ".",
    )
    return name.startswith(usual) and not name.endswith((".py", ".md"))
