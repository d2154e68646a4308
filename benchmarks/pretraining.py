"""Start-up as pretraining code does it, with truncated normals. Every process has one thread."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import methods, models
from benchmarks.harness import Method, Run, best, measure, table
from benchmarks.startup import OURS, by_model
from paraminit._compat.torch_trace import import_dynamo

WEIGHTS = partial(models.truncated, 8, 4096)


def on_one_thread(method: Method, *args: Any) -> Callable[[], nn.Module]:
    os.environ["LOCAL_WORLD_SIZE"] = str(os.cpu_count())  # as if each core had a rank
    torch.set_num_threads(1)
    import_dynamo()  # as an optimizer or transformers would have, and a first block does
    return method(*args)


def _best(repeats: int, method: Method, *args: Any, **options: Any) -> Run:
    return best(repeats, on_one_thread, method, *args, **options)


def truncated(repeats: int) -> str:
    weights = {
        "plain": _best(1, methods.plain, WEIGHTS),
        OURS: _best(repeats, methods.ours_sharded, WEIGHTS, playing=64),
    }
    plain = _best(1, methods.plain, models.modernbert)
    ours = _best(repeats, methods.ours_whole, models.modernbert)
    if ours.digest != plain.digest:
        raise RuntimeError("ModernBERT differs from its plain build")
    return by_model(
        {"8 weights of 4096² on 64": weights, "ModernBERT-base": {"plain": plain, OURS: ours}}
    )


def recorded_together(model: methods.Model) -> Callable[[], nn.Module]:
    return methods.recorded(model, group=dist.group.WORLD)


def shared_search(repeats: int) -> str:
    """By CPU time, since the ranks may have to share cores."""
    rows = []
    for count, width in ((32, 4096), (2, 32_768)):
        weights = partial(models.truncated, count, width)
        alone, together = (
            min(measure(on_one_thread, method, weights, ranks=4).cpu for _ in range(repeats))
            for method in (methods.recorded, recorded_together)
        )
        figures = f"{alone:.2f}", f"{together:.2f}", f"{alone / together:.2f}×"
        rows.append([f"{count} of {width}²", *figures])
    return table(["Weights", "A rank alone, CPU s", "With `group=` of 4", "Ratio"], rows)


def torchtitan(repeats: int) -> str:
    if importlib.util.find_spec("torchtitan") is None:
        return "This needs torchtitan."
    runs = {
        "its meta init": _best(1, methods.meta_recipe, models.titan, playing=64),
        OURS: _best(repeats, methods.ours_sharded, partial(models.titan, True), playing=64),
    }
    return by_model({"torchtitan's Llama-8B on 64": runs})
