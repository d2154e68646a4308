"""Check that an adapter is loaded into a model with the settings that it was trained with.

With other settings, the same tensors give other outputs. PEFT's own class parses the
`adapter_config.json` beside a checkpoint, so that a key which an older file lacks has its default.
Every field is then compared with the config of the adapter that the checkpoint is loaded into,
except the fields known to leave the outputs alone. So a field that PEFT adds later is compared too.
Fields that can spell one adapter in several ways are compared by what they give each loaded layer:
its scale, and its token indices.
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
from paraminit.weights.checkpoint import load_error
from paraminit.weights.folders import ADAPTER_CONFIG, read_json

_Settings: TypeAlias = dict[str, Any]

# These fields say where an adapter is, which its tensors' names show already. They are not even
# parsed: PEFT fills them in while it builds an adapter, and may then save a combination that it
# refuses to read.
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
# PEFT reads each of these fields only if the field that it maps to is set.
_SWITCHES = {
    "qalora_group_size": "use_qalora",
    "num_cayley_neumann_terms": "use_cayley_neumann",
    "cayley_neumann_eps": "use_cayley_neumann",
    "eps": "coft",
}
# The adapter types whose scale is alpha divided by the rank, with the name of their alpha field.
# `alpha_pattern` and `rank_pattern` override both numbers for single layers.
_ALPHAS = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}
_TOKENS = "trainable_token_indices"


def check_adapter_settings(
    model: nn.Module, checkpoint: Checkpoint, matched: Match, loaded: Set[str]
) -> None:
    """Raise if the adapter config beside the checkpoint differs from that of the model's adapter.

    `loaded` has the model's names that get values.
    """
    path = checkpoint.folder and checkpoint.folder / ADAPTER_CONFIG
    if not (path and path.is_file()):
        return
    names = [entry.name for entry in matched.found if entry.name in loaded]
    for config, layers in _loaded_layers(model, names):
        as_written = read_json(path)
        saved = _settings(_parse(checkpoint, as_written, type(config)))
        live = _settings(config)
        differing = _differences(saved, live, layers) or _other_parameters(as_written, live, layers)
        if differing:
            raise load_error(
                checkpoint.label,
                f"its {ADAPTER_CONFIG} differs from the model's adapter: {', '.join(differing)}. "
                "Build the adapter with the saved config, or pass strict=False to keep the "
                "model's settings.",
            )


def _loaded_layers(model: nn.Module, names: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """Yield the loaded adapter's config, with its layers' names as PEFT's patterns see them."""
    adapters = Adapters(model)
    owners = set(filter(None, map(adapters.owner, names)))
    if len(owners) != 1:
        return  # one config cannot be that of several adapters
    owner = owners.pop()
    modules = {plain_name(path): module for path, module in walk(model, every_name=True)}
    layers = dict.fromkeys(filter(None, map(adapters.layer_of, names)))
    # PEFT's wrappers have `peft_config` too, but its patterns are relative to the innermost module
    # that has it. So the inner modules claim their layers first.
    for path, module in reversed(modules.items()):
        if (config := (vars(module).get("peft_config") or {}).get(owner)) is None:
            continue
        prefix, keys = f"{path}." if path else "", []
        for layer in [name for name in layers if name.startswith(prefix)]:
            del layers[layer]
            key = name_in_base(f"{layer.removeprefix(prefix)}.").removesuffix(".")
            parameter = getattr(modules.get(layer), "parameter_name", None)
            keys.append(join(key, parameter) if parameter else key)
        if keys:
            yield config, keys


def _parse(checkpoint: Checkpoint, saved: _Settings, config_class: Any) -> Any:
    """Build a PEFT config from the `saved` JSON, without the fields in `_TARGETS`."""
    saved = {key: value for key, value in saved.items() if not _TARGETS.fullmatch(key)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the warnings are advice on building an adapter
            return config_class.from_peft_type(**config_class.check_kwargs(**saved))
    except (ImportError, LookupError, TypeError, ValueError) as error:
        raise load_error(
            checkpoint.label,
            f"PEFT cannot read its {ADAPTER_CONFIG} as a {config_class.__name__} ({error}). Build "
            "the adapter with the saved config, or pass strict=False to keep the model's settings.",
        ) from error


def _settings(config: Any) -> _Settings:
    """Return a config's fields as JSON values, with None for whatever is off or empty."""
    text = json.dumps(config.to_dict(), default=lambda v: sorted(v) if type(v) is set else str(v))
    settings = {
        key: None if value is False or value in ([], {}) else value
        for key, value in json.loads(text).items()
    }
    if ranges := settings.get("layer_replication"):
        settings["layer_replication"] = [layer for bounds in ranges for layer in range(*bounds)]
    return settings


def _differences(saved: _Settings, live: _Settings, layers: list[str]) -> list[str]:
    """Describe each setting that differs and would change the outputs of these `layers`."""

    def described(name: str, there: object, here: object) -> str:
        return f"{name} is {there!r} there and {here!r} in the model"

    def differing(keys: Iterable[str]) -> list[str]:
        return [
            described(k, saved.get(k), live.get(k)) for k in keys if saved.get(k) != live.get(k)
        ]

    if problems := differing(["peft_type"]):
        return problems
    alpha = _ALPHAS.get(live["peft_type"])
    of_scale = (alpha, "alpha_pattern", "use_rslora") if alpha else ()
    problems = differing(key for key in live if key not in of_scale and _matters(key, saved, live))
    for layer in layers:
        there, here = (_token_indices(side, layer) for side in (saved, live))
        if there and here and there != here:
            return [*problems, described(f"{_TOKENS} of {layer}", there, here)]
        if not of_scale or layer.endswith(".token_adapter"):
            continue
        old, new = _scale(saved, layer), _scale(live, layer)
        if not math.isclose(old, new, rel_tol=1e-12):
            causes = differing([*of_scale, "r", "rank_pattern"])
            return [*problems, *causes, described(f"so the scale of {layer}", old, new)]
    return problems


def _other_parameters(saved: _Settings, live: _Settings, layers: list[str]) -> list[str]:
    """Describe the difference if a loaded layer's parameter was not in `target_parameters`.

    An adapter's keys name the module that it is for, but not which of that module's parameters.
    """
    there, here = (side.get("target_parameters") or [] for side in (saved, live))

    def is_among(targets: list[str], layer: str) -> bool:
        return any(f".{layer}".endswith(f".{target}") for target in targets)

    if there and any(is_among(here, layer) and not is_among(there, layer) for layer in layers):
        return [f"target_parameters is {there!r} there and {here!r} in the model"]
    return []


def _matters(key: str, saved: _Settings, live: _Settings) -> bool:
    """Return whether the field `key` must be equal in both configs."""
    if key == _TOKENS or _TARGETS.fullmatch(key) or _NOT_COMPARED.fullmatch(key):
        return False
    # This field seeds random projections. It does not matter if they are in the checkpoint.
    if key == "projection_prng_key":
        return not (saved.get("save_projection") and live.get("save_projection"))
    return key not in _SWITCHES or bool(live.get(_SWITCHES[key], True))


def _scale(settings: _Settings, layer: str) -> float:
    default = settings[_ALPHAS[settings["peft_type"]]]
    alpha = hf.peft_pattern_value(layer, settings["alpha_pattern"], default)
    rank = hf.peft_pattern_value(layer, settings["rank_pattern"], settings["r"])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _token_indices(settings: _Settings, layer: str) -> list[int] | None:
    """Return the indices of a layer's trainable tokens.

    Return None if the layer has none, or takes them from the layer that it is tied to.
    """
    if (module := layer.removesuffix(".token_adapter")) == layer:
        return None
    if not isinstance(indices := settings.get(_TOKENS), dict):
        return indices
    return next((tokens for key, tokens in indices.items() if module.endswith(key)), None)
