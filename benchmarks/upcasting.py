"""Low-precision storage in LoRA training, beside bf16 and diffusers' layerwise casting.

python -m benchmarks.upcasting [memory] [fsdp] [time] [save] [perplexity]

Memory is what glibc's allocator has handed out, so it counts every copy, whoever holds it.
"""

import argparse
import copy
import ctypes
import gc
import math
import pydoc_data.topics
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

import paraminit

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
# diffusers' defaults, so that both cast the same layers.
SKIP = ("pos_embed", "patch_embed", "norm", "^proj_in$", "^proj_out$")
MIB = 2**20


class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def in_use():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # hblkhd and uordblks: mapped chunks and heap chunks


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        use_cache=False,
    )
    ids = torch.randint(4096, (1, 32))
    return LlamaForCausalLM(config), ["q_proj", "v_proj"], lambda m: m(ids, labels=ids).loss


def flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=4,
        joint_attention_dim=512,
        pooled_projection_dim=512,
    )
    inputs = {
        "hidden_states": torch.randn(1, 24, 64, dtype=BF16),
        "encoder_hidden_states": torch.randn(1, 8, 512, dtype=BF16),
        "pooled_projections": torch.randn(1, 512, dtype=BF16),
        "timestep": torch.ones(1),
        "img_ids": torch.zeros(24, 3),
        "txt_ids": torch.zeros(8, 3),
    }
    return model, ["to_q", "to_v"], lambda m: m(**inputs).sample.float().square().mean()


def build(make, method):
    """The model with LoRA, its loss function, and paraminit's report if that was used."""
    from diffusers.hooks import apply_layerwise_casting
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    model, targets, loss = make()
    inject_adapter_in_model(
        LoraConfig(r=8, target_modules=targets), torch.nn.Module.to(model, BF16)
    )
    report = None
    if method == "paraminit":
        report = paraminit.apply_layerwise_upcasting(model, E4M3, BF16, SKIP)
    elif method == "diffusers" and hasattr(model, "enable_layerwise_casting"):
        model.enable_layerwise_casting(E4M3, BF16)
    elif method == "diffusers":
        apply_layerwise_casting(model, E4M3, BF16, (*SKIP, "lora"))
    return model, loss, report


def held_after_forward(make, method, sharded):
    """The bytes that go when the model and its graph do, at the end of a second forward pass."""
    model, loss, report = build(make, method)
    if sharded:
        paraminit.shard(model, reshard_after_forward=True)
    loss(model).backward()
    model.zero_grad()
    output = loss(model)
    gc.collect()
    held = in_use()
    del model, output
    gc.collect()
    return held - in_use(), report


def memory(world_size=0):
    methods = ["bf16", "paraminit"] if world_size else ["bf16", "diffusers", "paraminit"]
    for make in (llama, flux):
        found = {method: held_after_forward(make, method, world_size) for method in methods}
        weights = found["paraminit"][1].bytes_before / (world_size or 1)
        stock = found["bf16"][0]
        for method, (held, _) in found.items():
            # All else is the same, so any difference belongs to the cast layers' weights.
            cast = weights + held - stock
            where = f"rank {dist.get_rank()} of {world_size}" if world_size else "one process"
            print(
                f"{make.__name__:6}{method:10}{where}: cast weights {cast / MIB:5.1f} MiB "
                f"({cast / weights:.3f}), all {held / MIB:5.1f} MiB ({held / stock:.3f})",
                flush=True,
            )


def on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    memory(2)
    dist.destroy_process_group()


def fsdp():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (Path(folder, "store"),), nprocs=2)


def step_times(repeats=5):
    """CPU time for forward and backward. The methods take turns, and the best round counts."""
    for make in (llama, flux):
        built = {method: build(make, method) for method in ("bf16", "diffusers", "paraminit")}
        best = dict.fromkeys(built, math.inf)
        for _ in range(repeats):
            for method, (model, loss, _) in built.items():
                start = time.process_time()
                loss(model).backward()
                best[method] = min(best[method], time.process_time() - start)
        for method, seconds in best.items():
            ratio = seconds / best["bf16"]
            print(f"{make.__name__:6}{method:10}step {seconds * 1e3:4.0f} ms ({ratio:.2f})")


def peak_of(function):
    """The most that `function` adds, sampled by a thread."""
    start = peak = in_use()
    done = threading.Event()

    def sample():
        nonlocal peak
        while not done.wait(1e-4):
            peak = max(peak, in_use())

    thread = threading.Thread(target=sample)
    thread.start()
    function()
    done.set()
    thread.join()
    return peak - start


def save():
    for method in ("bf16", "paraminit"):
        model = build(llama, method)[0]
        resting = sum(parameter.nbytes for parameter in model.parameters())
        with tempfile.TemporaryFile() as file:
            peak = resting + peak_of(lambda m=model: torch.save(m.state_dict(), file))
        print(f"llama {method:10}save: at rest {resting / MIB:.1f} MiB, peak {peak / MIB:.1f} MiB")


GPT2_CASTS = {
    "scaled": {},
    "plain": {"scaling": None},
    "scaled, wte skipped": {"skip_modules_pattern": "wte"},
}


@torch.no_grad()
def gpt2_errors(passages=8, length=512):
    """For each cast and passage: the rise in loss, and the KL divergence from float32, per token.

    The passages are evenly spaced through Python's language reference.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    stock = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    models = {method: copy.deepcopy(stock) for method in GPT2_CASTS}
    for method, options in GPT2_CASTS.items():
        paraminit.apply_layerwise_upcasting(models[method], E4M3, torch.float32, **options)
    errors = {method: [] for method in models}
    for piece in ids.chunk(passages, dim=1):
        x = piece[:, :length]
        exact = stock(x, labels=x)
        truth = exact.logits[0].log_softmax(-1)
        for method, model in models.items():
            output = model(x, labels=x)
            guess = output.logits[0].log_softmax(-1)
            divergence = torch.nn.functional.kl_div(
                guess, truth, reduction="batchmean", log_target=True
            )
            errors[method].append((output.loss - exact.loss, divergence))
    return {method: torch.tensor(rows).T for method, rows in errors.items()}


def perplexity():
    for method, (rise, divergence) in gpt2_errors().items():
        print(
            f"gpt2  {method:20}perplexity ratio {rise.mean().exp():.4f}, "
            f"worst passage {rise.max().exp():.4f}, KL {divergence.mean():.5f}"
        )


PARTS = {"memory": memory, "fsdp": fsdp, "time": step_times, "save": save, "perplexity": perplexity}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
