"""What a server imports before it forks ranks, so that each of them need not."""

import gc
import importlib

for name in (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "paraminit.context.context",
    "paraminit.context.materialize",
    "paraminit.context.load",
    "paraminit.recipe.prepare",
    "paraminit.saving.writer",
    "hypothesis",
    "pytest",
):
    importlib.import_module(name)

gc.freeze()  # or a rank's first full collection would copy every page of these
