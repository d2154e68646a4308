"""Apply the renames and merges that transformers applies on load, from its own tables.

transformers' operations run on placeholders, so a merged or split tensor is still read by region.
"""

import copy
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from paraminit import tape
from paraminit._compat import hf
from paraminit.base.source import Source
from paraminit.introspection import is_instance
from paraminit.modules.classes import own_class
from paraminit.modules.copying import copy_tree, shallow_copy
from paraminit.modules.matcher import unwrap
from paraminit.weights.checkpoint import from_state_dict

# Older versions of transformers saved these buffers, and current versions compute them.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class Route(NamedTuple):
    """The name that a key goes to, and the pattern of the converter that takes it there, if any."""

    name: str
    pattern: str | None = None


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_obsolete(module: nn.Module, key: str) -> bool:
    """Return whether `from_pretrained` would ignore this unused key without a warning."""
    if not is_pretrained(module):
        return False
    patterns = getattr(module, hf.IGNORED_KEYS, None) or ()
    return any(re.search(pattern, key) for pattern in (*patterns, *_OBSOLETE))


def may_be_missing(networks: dict[str, nn.Module], name: str) -> bool:
    """Return whether `from_pretrained` would let the tensor `name` be missing without a warning."""
    return any(
        re.search(pattern, name.removeprefix(path))
        for path, network in networks.items()
        if name.startswith(path) and is_pretrained(network)
        for pattern in getattr(network, hf.OPTIONAL_KEYS, None) or ()
    )


class Conversions:
    """transformers' renames and converters for one model.

    Use an instance for one reading of one checkpoint: some renames remember the keys they have
    seen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = _as_built(model)
        self._library, self._renamings, self._converters = hf.conversion_tables(self._model)

    def routes(self, keys: Collection[str], names: dict[str, Any]) -> dict[str, Route]:
        """Return each key's route, in the order that converters need: expert 10 comes after 9."""
        steps = self._renamings, self._converters, self._model.base_model_prefix, names
        return {
            key: Route(*self._library.rename_source_key(key, *steps))
            for key in sorted(keys, key=self._library.dot_natural_key)
        }

    def convert(self, name: str, inputs: list[tuple[str, Source]]) -> dict[str, Source]:
        """Run the converter for `name` on (pattern, source) pairs, and return its outputs."""
        converter = next(c for c in self._converters[::-1] if inputs[0][0] in c.source_patterns)
        converter = copy.deepcopy(converter)
        for pattern, source in inputs:
            converter.add_tensor(name, name, pattern, tape.from_source(source))
        outputs = converter.convert(name, model=self._model, config=self._model.config)
        tensors = {key: out[0] if isinstance(out, list) else out for key, out in outputs.items()}
        return from_state_dict(tensors).tensors


def _as_built(model: nn.Module) -> nn.Module:
    """Return a shallow copy without the wrappers and mixins that hide the model from the tables."""
    return copy_tree(
        model,
        lambda _, module: shallow_copy(module, own_class(module)),
        lambda module: unwrap("", module)[1],
    )
