"""Each norm's time for forward and backward, and the bytes it saves for backward, beside stock.

python -m benchmarks.norms [--device cuda]
"""

import argparse
import copy
import time

import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from paraminit import apply_fast_norms, apply_low_precision_norms

TOKENS, IMAGES = (2, 1024, 2048), (4, 256, 64, 64)
NORMS = {
    "GroupNorm": (lambda: nn.GroupNorm(32, 256), IMAGES),
    "LayerNorm": (lambda: nn.LayerNorm(2048), TOKENS),
    "RMSNorm": (lambda: nn.RMSNorm(2048), TOKENS),
    "LlamaRMSNorm": (lambda: LlamaRMSNorm(2048), TOKENS),
    "GemmaRMSNorm": (lambda: GemmaRMSNorm(2048), TOKENS),
}
STOCK = ["GroupNorm", "LayerNorm", "RMSNorm"]


def forward(norm, x, autocast):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        return norm(x)


def saved_bytes(norm, x, autocast):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(norm, x, autocast)
    return sum(storages.values())


def best_times(norms, x, autocast, repeats):
    """The norms take turns, so that a change in the machine's load touches them alike."""
    synchronize = torch.get_device_module(x.device).synchronize
    grads = [torch.randn_like(forward(norm, x, autocast)) for norm in norms]
    times = [[] for _ in norms]
    for _ in range(repeats):
        for norm, grad, own in zip(norms, grads, times, strict=True):
            synchronize()
            start = time.perf_counter()
            torch.autograd.grad(forward(norm, x, autocast), [x, *norm.parameters()], grad)
            synchronize()
            own.append(time.perf_counter() - start)
    return [min(own) for own in times]


def compare(name, dtype, change, options, shape=None):
    build, usual_shape = NORMS[name]
    autocast = change is apply_low_precision_norms
    stock = build().to(options.device, torch.float32 if autocast else dtype)
    ours = copy.deepcopy(stock)
    (kernel,) = change(ours).kernels.values()
    x = torch.randn(shape or usual_shape, dtype=dtype, device=options.device, requires_grad=True)
    times = best_times([stock, ours], x, autocast, options.repeats)
    saved = [saved_bytes(norm, x, autocast) for norm in (stock, ours)]
    cells = [
        name + (", one row" if shape else ""),
        str(dtype).removeprefix("torch."),
        kernel,
        f"{times[0] * 1e3:.2f}",
        f"{times[1] / times[0]:.2f}",
        f"{saved[0] / 2**20:.3g}",
        f"{saved[1] / saved[0]:.2f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def heading(title):
    print(f"\n{title}\n")
    print("| Norm | Input | Kernel | Stock, ms | Time ratio | Stock saves, MiB | Saved ratio |")
    print("|---" * 7 + "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    heading("apply_fast_norms")
    for name in NORMS:
        for dtype in (torch.bfloat16, torch.float32):
            compare(name, dtype, apply_fast_norms, options)
    compare("LlamaRMSNorm", torch.bfloat16, apply_fast_norms, options, shape=(1, 2048))
    heading("apply_low_precision_norms, fp32 weights under bf16 autocast")
    for name in STOCK:
        for dtype in (torch.bfloat16, torch.float32):
            compare(name, dtype, apply_low_precision_norms, options)


if __name__ == "__main__":
    main()
