"""An adapter's tensors give its outputs only with the settings that it was trained with.

PEFT's own class parses the `adapter_config.json` beside a checkpoint, so that a key which an older
file lacks has its default. Every field is then compared with the config of the adapter that the
checkpoint is loaded into, except those known to leave the outputs alone. So a field that PEFT adds
later is compared too. Fields that can spell one adapter in several ways are compared by what they
give each loaded layer: its scale, and its token indices.
"""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Set
from typing import Any, TypeAlias

from torch import nn

from paraminit._compat import hf
from paraminit.loading.adapters import Adapters, name_in_base
from paraminit.loading.matching import Match
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import refuse
from paraminit.weights.folders import ADAPTER_CONFIG, read_json

_Settings: TypeAlias = dict[str, Any]

# Where an adapter is shows in its tensors' names. These are not even parsed: PEFT fills them in
# while it builds an adapter, and may then save a combination that it refuses to read.
_TARGETS = re.compile(
    r"(target|exclude|feedforward)_modules|target_parameters|modules_to_save"
    r"|layers_(to_transform|pattern)|ensure_weight_tying"
)
_NOT_COMPARED = re.compile(
    r"""
    # Bookkeeping, and how the adapter is stored or run.
    task_type | auto_mapping | peft_version | base_model_name_or_path | revision | inference_mode
    | save_.* | runtime_.* | megatron_.* | progressbar
    # Initial values, which the checkpoint replaces.
    | init_.* | d_initial | delora_lambda | lambda_pattern | (loftq|eva|corda|astra|lora_ga)_config
    # Training.
    | .*dropout.* | bias | .*_(loss|reg)_weight | tinit | tfinal | deltaT | beta[12] | total_step
    | target_r | final_warmup | mask_interval
    # Sizes, which show in the tensors' shapes.
    | r | rank_pattern | .*block_(size|num)(_pattern)? | n_frequency(_pattern)?
    # PEFT corrects it for each layer.
    | fan_in_fan_out
    """,
    re.VERBOSE,
)
# Each is read only if another field is set.
_SWITCHES = {
    "qalora_group_size": "use_qalora",
    "num_cayley_neumann_terms": "use_cayley_neumann",
    "cayley_neumann_eps": "use_cayley_neumann",
    "eps": "coft",
}
# The adapter types whose scale is an alpha over the rank, each with patterns that override it.
_ALPHAS = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}
_TOKENS = "trainable_token_indices"


def check_adapter_settings(
    model: nn.Module, checkpoint: Checkpoint, matched: Match, loaded: Set[str]
) -> None:
    """`loaded` has the model's names that get values."""
    path = checkpoint.folder and checkpoint.folder / ADAPTER_CONFIG
    if not (path and path.is_file()):
        return
    names = [entry.name for entry in matched.found if entry.name in loaded]
    for config, layers in _loaded_layers(model, names):
        saved = _parse(checkpoint, as_written := read_json(path), type(config))
        differing = _differences(_settings(saved), own := _settings(config), layers)
        if differing := differing or _other_parameters(as_written, own, layers):
            raise refuse(
                checkpoint.label,
                f"its {ADAPTER_CONFIG} differs from the model's adapter: {', '.join(differing)}. "
                "Build the adapter with the saved config, or pass strict=False to keep the "
                "model's settings.",
            )


def _loaded_layers(model: nn.Module, names: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """The loaded adapter's config, with its layers under the names that PEFT's patterns match."""
    adapters = Adapters(model)
    owners = set(filter(None, map(adapters.owner, names)))
    if len(owners) != 1:
        return  # one config cannot be that of several adapters
    owner = owners.pop()
    modules = {plain_name(path): module for path, module in walk(model, every_name=True)}
    layers = dict.fromkeys(filter(None, map(adapters.layer_of, names)))
    # PEFT's wrappers have the table too, but patterns start from the innermost module with it.
    for path, module in reversed(modules.items()):
        if (config := (vars(module).get("peft_config") or {}).get(owner)) is None:
            continue
        prefix, keys = f"{path}." if path else "", []
        for layer in [each for each in layers if each.startswith(prefix)]:
            del layers[layer]
            key = name_in_base(f"{layer.removeprefix(prefix)}.").removesuffix(".")
            parameter = getattr(modules.get(layer), "parameter_name", None)
            keys.append(join(key, parameter) if parameter else key)
        if keys:
            yield config, keys


def _parse(checkpoint: Checkpoint, saved: _Settings, config_class: Any) -> Any:
    saved = {key: value for key, value in saved.items() if not _TARGETS.fullmatch(key)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are advice on building an adapter
            return config_class.from_peft_type(**config_class.check_kwargs(**saved))
    except (ImportError, LookupError, TypeError, ValueError) as error:
        raise refuse(
            checkpoint.label,
            f"PEFT cannot read its {ADAPTER_CONFIG} as a {config_class.__name__} ({error}). Build "
            "the adapter with the saved config, or pass strict=False to keep the model's settings.",
        ) from error


def _settings(config: Any) -> _Settings:
    """As JSON's types, with None for whatever is off or empty."""
    text = json.dumps(config.to_dict(), default=lambda v: sorted(v) if type(v) is set else str(v))
    settings = {
        key: None if value is False or value in ([], {}) else value
        for key, value in json.loads(text).items()
    }
    if ranges := settings.get("layer_replication"):
        settings["layer_replication"] = [layer for each in ranges for layer in range(*each)]
    return settings


def _differences(saved: _Settings, own: _Settings, layers: list[str]) -> list[str]:
    def described(name: str, there: object, here: object) -> str:
        return f"{name} is {there!r} there and {here!r} in the model"

    def differing(keys: Iterable[str]) -> list[str]:
        return [described(k, saved.get(k), own.get(k)) for k in keys if saved.get(k) != own.get(k)]

    if found := differing(["peft_type"]):
        return found
    alpha = _ALPHAS.get(own["peft_type"])
    of_scale = (alpha, "alpha_pattern", "use_rslora") if alpha else ()
    found = differing(key for key in own if key not in of_scale and _matters(key, saved, own))
    for layer in layers:
        there, here = (_token_indices(each, layer) for each in (saved, own))
        if there and here and there != here:
            return [*found, described(f"{_TOKENS} of {layer}", there, here)]
        if not of_scale or layer.endswith(".token_adapter"):
            continue
        old, new = _scale(saved, layer), _scale(own, layer)
        if not math.isclose(old, new, rel_tol=1e-12):
            causes = differing([*of_scale, "r", "rank_pattern"])
            return [*found, *causes, described(f"so the scale of {layer}", old, new)]
    return found


def _other_parameters(saved: _Settings, own: _Settings, layers: list[str]) -> list[str]:
    """An adapter's keys name the module that it is for, but not which of its parameters."""
    there, here = (each.get("target_parameters") or [] for each in (saved, own))

    def is_among(targets: list[str], layer: str) -> bool:
        return any(f".{layer}".endswith(f".{target}") for target in targets)

    if there and any(is_among(here, layer) and not is_among(there, layer) for layer in layers):
        return [f"target_parameters is {there!r} there and {here!r} in the model"]
    return []


def _matters(key: str, saved: _Settings, own: _Settings) -> bool:
    if key == _TOKENS or _TARGETS.fullmatch(key) or _NOT_COMPARED.fullmatch(key):
        return False
    if key == "projection_prng_key":  # the projections that it gives may be in the checkpoint
        return not (saved.get("save_projection") and own.get("save_projection"))
    return key not in _SWITCHES or bool(own.get(_SWITCHES[key], True))


def _scale(settings: _Settings, layer: str) -> float:
    default = settings[_ALPHAS[settings["peft_type"]]]
    alpha = hf.value_for(layer, settings["alpha_pattern"], default)
    rank = hf.value_for(layer, settings["rank_pattern"], settings["r"])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _token_indices(settings: _Settings, layer: str) -> list[int] | None:
    """None for a layer without them, or one that takes them from the layer that it is tied to."""
    if (module := layer.removesuffix(".token_adapter")) == layer:
        return None
    if not isinstance(indices := settings.get(_TOKENS), dict):
        return indices
    return next((each for key, each in indices.items() if module.endswith(key)), None)
