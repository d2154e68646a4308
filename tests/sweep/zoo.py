"""Small instances of every transformers and diffusers architecture."""

import contextlib
import copy
import inspect
import re

import diffusers
import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_ELEMENTS = 700_000_000
SMALL_ENOUGH = 3_000_000
DEPTH = re.compile(r"(^|_)(layers?|depths?|blocks|layers_per_block)$")
SMALLER = [
    (
        re.compile(
            r"(^|_)(intermediate_size|ffn_dim|d_ff|ffn_hidden_size|mlp_dim|d_inner)(_mlp)?$"
        ),
        48,
    ),
    (re.compile(r"^(num|n|moe_num)_(local_|routed_)?experts$"), 8),
    (re.compile(r"vocab_size"), 515),
    (re.compile(r"max_position_embeddings"), 512),
]
WIDTH = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim|embedding_dim)$")
# For sizes that some default configs leave as None, though their models need them.
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "prediction_length": 4, "vocab_size": 515}
UNSET |= {"in_channels": 32, "sample_size": 8, "sample_width": 8, "sample_height": 8}
UNSET |= {"patch_size": 2, "caption_channels": 32}
TOKEN = re.compile(r"(pad|padding)_(token_id|index|idx)$")


def shrink(config, level):
    """Level 0 cuts depth, vocabulary and experts, and 2 depth alone.

    Level 1 also divides widths, and 3 also fills in unset sizes.
    """
    settings = vars(config)
    depths = {
        value for name, value in settings.items() if DEPTH.search(name) and type(value) is int
    }
    for name, value in list(settings.items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value, level)
        elif value is None and name in UNSET and level == 3:
            settings[name] = UNSET[name]
        elif type(value) is int and DEPTH.search(name):
            settings[name] = min(value, 2)
        elif isinstance(value, list) and len(value) in depths and "layer" in name:
            settings[name] = value[:1] + value[-1:]
        elif type(value) is int and level != 2:
            limit = next((limit for pattern, limit in SMALLER if pattern.search(name)), value)
            settings[name] = 1 if TOKEN.search(name) and value > 100 else min(value, limit)
            if level and WIDTH.match(name) and value % 64 == 0:
                settings[name] = value // 8
    return config


def size(build):
    with torch.device("meta"):
        model = build()
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def smallest(candidates):
    """The builder of the smallest model among those that build at all."""
    found, problem = [], None
    for make_builder in candidates:
        try:
            build = make_builder()
            found.append((size(build), len(found), build))
        except Exception as error:
            problem = problem or f"{type(error).__name__}: {' '.join(str(error).split())[:110]}"
        if found and found[-1][0] < SMALL_ENOUGH:
            break
    if not found:
        raise LookupError(f"does not build plainly ({problem})")
    elements, _, build = min(found)
    if elements > MAX_ELEMENTS:
        raise LookupError(f"still has {elements / 1e6:.0f}M elements when shrunk")
    return build


def transformers_names():
    """One class for each model type: the one with a head, where there is one."""
    names = {}
    for table in (
        "MODEL",
        "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
        "MODEL_FOR_CAUSAL_LM",
        "MODEL_FOR_PRETRAINING",
    ):
        for kind, name in getattr(modeling_auto, f"{table}_MAPPING_NAMES").items():
            names[kind] = name if isinstance(name, str) else name[0]
    return sorted(set(names.values()))


def transformers_builder(name):
    try:
        cls = getattr(transformers, name)
        config_class = cls.config_class
    except Exception as error:
        raise LookupError(f"needs another package ({type(error).__name__})") from None

    def candidate(level):
        config = config_class() if level is None else shrink(config_class(), level)
        return lambda: cls(copy.deepcopy(config))

    return smallest(lambda level=level: candidate(level) for level in (1, 0, 2, None, 3))


def diffusers_names():
    names = []
    for name in dir(diffusers.models):
        with contextlib.suppress(Exception):
            cls = getattr(diffusers, name)
            if issubclass(cls, diffusers.ModelMixin) and cls is not diffusers.ModelMixin:
                names.append(name)
    return names


def diffusers_builder(name):
    cls = getattr(diffusers, name)
    defaults = {p.name: p.default for p in inspect.signature(cls.__init__).parameters.values()}

    def candidate(narrow):
        options = {}
        for key, value in defaults.items():
            if value is None and key in UNSET and narrow == 3:
                options[key] = UNSET[key]
            elif type(value) is int and DEPTH.search(key):
                options[key] = min(value, 1)
            elif narrow and key == "num_attention_heads" and type(value) is int:
                options[key] = 2
            elif narrow and key.endswith("block_out_channels") and isinstance(value, tuple | list):
                options[key] = (32, *[64] * (len(value) - 1))
            elif narrow > 1 and type(value) is int and value >= 1024 and value % 64 == 0:
                options[key] = value // 8
        return lambda: cls(**options)

    return smallest(lambda narrow=narrow: candidate(narrow) for narrow in (2, 1, 0, 3))


def builder(name):
    """`name` is `library.Class`. Raises LookupError, with the reason, if there is none to test."""
    library, _, cls = name.partition(".")
    return transformers_builder(cls) if library == "transformers" else diffusers_builder(cls)


def all_names():
    return [
        *(f"transformers.{name}" for name in transformers_names()),
        *(f"diffusers.{name}" for name in diffusers_names()),
    ]
