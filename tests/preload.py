"""What a server does before it forks ranks, so that each of them need not."""

import contextlib
import gc
import importlib
import sys

import paraminit
from tests.zero import quick_deepspeed

_ALWAYS = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "hypothesis",
    "pytest",
)
# For each library, the slow modules that it imports only at their first use.
_LATE_IMPORTS = {
    "deepspeed": (
        "deepspeed.module_inject.auto_ep_config",
        "deepspeed.runtime.quantization.config",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ),
    "peft": ("peft.tuners.lora.bnb",),
}


def finish_imports():
    """Do the slow first steps of the libraries that have been imported so far."""
    for library, names in _LATE_IMPORTS.items():
        if library in sys.modules:
            for name in names:
                _import_if_present(name)
    if "deepspeed" in sys.modules:
        quick_deepspeed()  # which probes the compiler for each of its operators
    gc.freeze()  # or a rank's first full collection would copy every page of these


def _import_if_present(name):
    with contextlib.suppress(ImportError):  # another release may lack it
        importlib.import_module(name)


for _name in _ALWAYS:
    importlib.import_module(_name)
for _name in paraminit.__all__:
    getattr(paraminit, _name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")
finish_imports()
