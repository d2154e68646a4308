"""What a model says must stay in float32, and the warning for a cast that rounds it."""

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
    """`casts` has the dtype that each parameter is about to get, by its id."""
    rounded: dict[int, str] = {}
    patterns: dict[str, None] = {}
    for _, model in (named for root in roots if casts for named in walk(root)):
        for dtype in (torch.float16, torch.bfloat16):
            if not (declared := list(float32_patterns(model, dtype))):
                continue
            for held in registered(walk(model)):
                if held.kind is not TensorKind.PARAMETER:
                    continue
                if casts.get(id(held.tensor)) == dtype and held.tensor.dtype == torch.float32:
                    if found := [each for each in declared if re.search(each, held.name)]:
                        rounded[id(held.tensor)] = held.name
                        patterns[found[0]] = None
    if rounded:
        selector = ", ".join(f'r"{pattern}"' for pattern in patterns)
        warnings.warn(
            f"dtype= rounds {len(rounded)} parameter(s) that the model declares must stay in "
            f"float32 ({some_of(list(rounded.values()))}). To keep them as from_pretrained does, "
            f"pass keep_fp32=[{selector}].",
            stacklevel=depth_of_caller(),
        )


def float32_patterns(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """Regular expressions for the names that the model's library would keep out of this cast."""
    usual, strict = hf.PRECISE_LISTS[:2]
    if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        lists = (usual, strict) if dtype == torch.float16 else (strict,)
        names = sorted({name for each in lists for name in getattr(model, each, None) or ()})
        yield from (f"({name.replace('*', '.*')})" for name in names)  # anywhere in a name
    elif is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        yield from (rf"(^|\.){re.escape(name)}(\.|$)" for name in getattr(model, usual) or ())
