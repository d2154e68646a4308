"""Find the parameters that a model declares must stay in float32, and warn if they are cast."""

import re
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from paraminit._compat import hf
from paraminit._compat.frames import depth_of_caller
from paraminit.introspection import is_instance
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import TensorKind, registered, walk


def warn_of_rounding(roots: list[nn.Module], casts: dict[int, torch.dtype]) -> None:
    """Warn if a cast would round parameters that their model declares must stay in float32.

    `casts` maps each parameter's id to the dtype that it is about to get.
    """
    if not casts:
        return
    rounded: dict[int, str] = {}
    patterns: dict[str, None] = {}
    for _, model in (named for root in roots for named in walk(root)):
        for dtype in (torch.float16, torch.bfloat16):
            if not (declared := list(float32_patterns(model, dtype))):
                continue
            for holding in registered(walk(model)):
                if holding.kind is not TensorKind.PARAMETER:
                    continue
                if casts.get(id(holding.tensor)) == dtype and holding.tensor.dtype == torch.float32:
                    if matching := [regex for regex in declared if re.search(regex, holding.name)]:
                        rounded[id(holding.tensor)] = holding.name
                        patterns[matching[0]] = None
    if rounded:
        selector = ", ".join(f'r"{pattern}"' for pattern in patterns)
        warnings.warn(
            f"dtype= rounds {len(rounded)} parameter(s) that the model declares must stay in "
            f"float32 ({some_of(list(rounded.values()))}). To keep them as from_pretrained does, "
            f"pass keep_fp32=[{selector}].",
            stacklevel=depth_of_caller(),
        )


def float32_patterns(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """Yield regexes for the names that the model's library would keep out of a cast to `dtype`."""
    usual, strict = hf.PRECISE_LISTS[:2]
    if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        lists = (usual, strict) if dtype == torch.float16 else (strict,)
        names = sorted({name for attr in lists for name in getattr(model, attr, None) or ()})
        yield from (f"({name.replace('*', '.*')})" for name in names)  # anywhere in a name
    elif is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        yield from (rf"(^|\.){re.escape(name)}(\.|$)" for name in getattr(model, usual) or ())
