"""Recognise a PEFT adapter, and give its tensors the names that `save_pretrained` would.

An engine saves the state dict of the whole PEFT model. In that state dict each adapter tensor has
the adapter's name in its key, and the frozen base model's tensors may be present too.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from paraminit.base.source import Source
from paraminit.converting import configs, homes
from paraminit.converting.report import listed
from paraminit.converting.sources import Opened, Tensors, with_names
from paraminit.errors import WeightsError
from paraminit.weights.checkpoint import load_error
from paraminit.weights.folders import ADAPTER_NAMES, CONFIG, MODEL_NAMES, read_json

PREFIX = "base_model.model."
_UNDER_PREFIX = re.compile(rf"(.*\.)?{re.escape(PREFIX)}")
# The dicts, here called tables, in which a PEFT layer keeps one entry for each adapter.
_TABLES = r"lora_\w+|ia3_l|hada_\w+|lokr_\w+|modules_to_save|trainable_tokens_delta"
_ADAPTER_NAME = re.compile(rf"\.(?:{_TABLES})\.(?!(?:weight|bias)$)([^.]+)")
TOKENS_OF_HEAD = ".lm_head.token_adapter.trainable_tokens_delta."
_EMBEDDING = re.compile(
    r"\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings|shared)"
    r"\.(token_adapter\.)?(base_layer\.)?(weight|bias)$"
)


class Adapter(NamedTuple):
    """An adapter, under the names that PEFT saves it with.

    Attributes:
        of_base: The base model's tensors, if the source is a run's whole state dict.
        model_config: The config of the model, if one was saved with the adapter.
        new_tokens: The ids that its tokenizer has added, and the base model's has not.
    """

    label: str
    tensors: Tensors
    of_base: Tensors
    config: configs.Json
    model_config: configs.Json
    new_tokens: set[int]


def is_adapter(source: Opened, has_adapter_config: bool) -> bool:
    """Return whether `source` is a PEFT adapter, or a run that contains one."""
    if source.adapter_beside:
        return False
    if any(re.search(rf"\.({_TABLES})(\.|$)", key) for key in source.tensors):
        return has_adapter_config or any(map(_UNDER_PREFIX.match, source.tensors))
    # Other methods have other tables. The file's name tells, or else the config and PEFT's prefix.
    if source.label.endswith(tuple(ADAPTER_NAMES)) or _is_adapters_folder(source):
        return True
    return has_adapter_config and any(map(_UNDER_PREFIX.match, source.tensors))


def _is_adapters_folder(source: Opened) -> bool:
    def has(names: list[str]) -> bool:
        return any((source.folder / name).exists() for name in names)

    return not source.is_one_file and has(ADAPTER_NAMES) and not has(MODEL_NAMES)


def no_config(label: str) -> WeightsError:
    return load_error(
        label,
        "it is a PEFT adapter, but no adapter_config.json says how it applies. Write that file "
        "beside it with model.peft_config['default'].save_pretrained(folder).",
    )


def split(source: Opened, config: Mapping[str, Any]) -> tuple[Tensors, Tensors]:
    """Return the tensors that PEFT would save, under PEFT's names, and the base model's tensors."""
    tensors = under_one_prefix(source)
    names = sorted({match[1] for key in tensors if (match := _ADAPTER_NAME.search(key))})
    if not names:
        if any("default" in key.split(".") for key in tensors):
            raise load_error(
                source.label,
                f"it is the state dict of a model with a {config.get('peft_type')} adapter, which "
                "only PEFT can pick out. Load it, and save the adapter with save_pretrained.",
            )
        return tensors, {}
    if len(names) > 1:
        raise load_error(
            source.label,
            f"it holds the adapters {listed(names)}. Leave all but one out, as with "
            f"--rename {names[-1]}=None.",
        )
    frozen = _of_base_model(tensors, config)
    # A list names tokens of the input embedding only. The head's copy of them comes from a tie.
    if isinstance(config.get("trainable_token_indices"), list):
        frozen |= dict.fromkeys(key for key in tensors if TOKENS_OF_HEAD in key)
    of_adapter = {key: tensor for key, tensor in tensors.items() if key not in frozen}
    return with_names(source.label, of_adapter, _without_adapter_name), {
        k: tensors[k] for k in frozen
    }


def under_one_prefix(source: Opened) -> Tensors:
    """Return the source's tensors under PEFT's standard prefix.

    DDP and Lightning put more in front of that prefix, and transformers' `add_adapter` omits it.
    """
    matches = {key: _UNDER_PREFIX.match(key) for key in source.tensors}
    prefixes = {key: match[0] if match else "" for key, match in matches.items()}
    if not any(prefixes.values()):
        is_of_layers = any(re.search(rf"\.({_TABLES})(\.|$)", key) for key in source.tensors)
        added = PREFIX if is_of_layers else ""
        return {added + key: tensor for key, tensor in source.tensors.items()}
    prefix = next(filter(None, prefixes.values()))
    outer = prefix.removesuffix(PREFIX)
    if outer and (others := [key for key, key_prefix in prefixes.items() if key_prefix != prefix]):
        raise load_error(
            source.label,
            f"the adapter is under {prefix}, and these tensors are not: {listed(others)}. Leave "
            "them out with --rename NAME=None.",
        )
    return {key.removeprefix(outer): tensor for key, tensor in source.tensors.items()}


def _without_adapter_name(key: str) -> str:
    if match := _ADAPTER_NAME.search(key):
        key = key[: match.start(1) - 1] + key[match.end(1) :]
    key = key.replace(".modules_to_save.", ".")
    return re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", key)


def _of_base_model(tensors: Tensors, config: Mapping[str, Any]) -> dict[str, None]:
    """Return the keys that belong to the base model, which PEFT would not save."""
    others = [key for key in tensors if not _ADAPTER_NAME.search(key)]
    wrapped = [key for key in others if ".base_layer." in key and not key.endswith("bias")]
    has_other_layers = any(len(tensors[k].shape) > 1 and not _EMBEDDING.search(k) for k in others)
    if not (wrapped and has_other_layers) and all(map(_EMBEDDING.search, wrapped)):
        return dict.fromkeys(key for key in others if is_unused_original(key))
    embeddings = [key for key in others if _EMBEDDING.search(key)]
    rows = {tensors[key].shape[0] for key in embeddings}
    is_resized = bool(rows) and _may_be_resized(config, rows)
    if is_resized:  # the layer that predicts the tokens may have any name
        embeddings += [key for key in others if set(tensors[key].shape[:1]) & rows]
    bias = config.get("bias") or "none"

    def is_saved(key: str) -> bool:
        if key in embeddings and (
            is_resized or re.search(r"(?<!token_adapter)\.base_layer\.", key)
        ):
            return True
        if key.endswith("bias") and not is_unused_original(key):
            return bias == "all" or (bias.endswith("_only") and key.endswith(".base_layer.bias"))
        return False

    return dict.fromkeys(key for key in others if not is_saved(key))


def is_in_use(key: str, source: Source) -> bool:
    """Return whether a run's tensor affects the model's outputs.

    An empty tensor does not: ZeRO-3 leaves those for frozen weights.
    """
    return bool(source.shape.numel()) and not (is_unused_original(key) or TOKENS_OF_HEAD in key)


def is_unused_original(key: str) -> bool:
    """Return whether `key` is the original of a module or of rows that the adapter replaces."""
    return ".original_module." in key or ".trainable_tokens_original." in key


def _may_be_resized(config: Mapping[str, Any], rows: set[int]) -> bool:
    """Return whether the run's embeddings may have another size than the base model's.

    If the base model's config cannot be read, the answer is True: saving an unneeded embedding does
    less harm than dropping a needed one.
    """
    if not (name := config.get("base_model_name_or_path")):
        return False
    try:
        base = read_json(homes.folder_of(name, [CONFIG]) / CONFIG)
    except (OSError, ValueError, WeightsError):
        return True
    return (base.get("text_config") or base).get("vocab_size") not in (None, *rows)
