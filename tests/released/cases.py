"""The models behind the saved files, and what is observed of them. Public API only.

The pickles name this module and its classes: add to it, but do not rename or change what is here.
"""

import torch
from torch import nn

import paraminit

WIDTH = 8
RECIPE = {
    "version": 1,
    "blocks": "layers",
    "norms": {"low_precision": True, "fast": True},
    "storage": {"dtype": "fp8", "compute_dtype": "float32", "skip": ["norm", "head"]},
    "checkpointing": {"target": "first-1", "mode": "selective"},
    "compile": {"backend": "eager", "dynamic": False},
    "sharding": {"engine": "fsdp2", "param_dtype": "bf16", "reshard_after_forward": False},
    "materialize": {"weights": "org/base", "rename": {"old.": "new."}, "on_mismatch": "init"},
}
TRAINING = ("--steps", "4", "--lr", "1e-2", "--batch-size", "4", "--length", "16")


class HandRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.eps = 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Block(nn.Module):
    def __init__(self, *norms):
        super().__init__()
        self.norms = nn.Sequential(*norms)
        self.linear = nn.Linear(WIDTH, WIDTH)
        for parameter in self.norms.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        return x + torch.tanh(self.linear(self.norms(x)))


class OwnLayerNorm(nn.LayerNorm):
    """A subclass gets a class made at run time, which is pickled in another way."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, WIDTH)
        self.layers = nn.Sequential(
            Block(nn.LayerNorm(WIDTH), nn.GroupNorm(2, WIDTH)),
            Block(nn.RMSNorm(WIDTH), OwnLayerNorm(WIDTH)),
            Block(HandRMSNorm()),
        )
        self.head = nn.Linear(WIDTH, 16, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


class Scale(paraminit.ModelHook):
    def __init__(self, factor):
        self.factor = factor

    def post_forward(self, module, output):
        return output * self.factor


def store_in_fp8(model):
    for module in (model.embed, *(block.linear for block in model.layers)):
        module.weight.requires_grad_(False)
    return paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)


def checkpoint(model):
    return paraminit.apply_block_checkpointing(
        model, {"full": [0], "selective": [1], "offload": [2]}
    )


def add_hook(model):
    paraminit.HookRegistry(model.layers[1]).register("scale", Scale(0.5))


CHANGES = {
    "checkpointed": checkpoint,
    "low-precision-norms": paraminit.apply_low_precision_norms,
    "fast-norms": paraminit.apply_fast_norms,
    "fp8": store_in_fp8,
    "hooked": add_hook,
}
KINDS = ("managed", *CHANGES, "combined")


def build(kind, seed=0):
    torch.manual_seed(seed)
    if kind in CHANGES:
        model = Net()
        CHANGES[kind](model)
        return model
    model = build_lazily()
    if kind == "combined":
        for name in ("low-precision-norms", "fast-norms", "fp8", "checkpointed", "hooked"):
            CHANGES[name](model)
    paraminit.materialize(model)
    return model


def build_lazily():
    with paraminit.InitContext(lazy=True):
        return Net()


def tokens():
    return torch.arange(12) * 5 % 16


def step(model):
    """The output of one step and then its gradients, as one vector."""
    model.zero_grad()
    output = model(tokens())
    nn.functional.cross_entropy(output, tokens().roll(1)).backward()
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    return torch.cat([tensor.flatten() for tensor in (output.detach(), *gradients)])


def describe(model):
    """Plain data that shows each change to be in force. None of it depends on the CPU."""
    runs = []
    handles = [
        block.norms.register_forward_hook(lambda *_, number=number: runs.append(number))
        for number, block in enumerate(model.layers)
    ]
    step(model)
    for handle in handles:
        handle.remove()
    norms = [norm for block in model.layers for norm in block.norms]
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = [str(norm(torch.ones(2, WIDTH)).dtype) for norm in norms]
    return {
        "parameters": {
            name: f"{p.dtype}, {'trainable' if p.requires_grad else 'frozen'}"
            for name, p in model.named_parameters()
        },
        "hooks": {
            name: list(hooks)
            for name, module in model.named_modules()
            if (hooks := paraminit.HookRegistry(module))
        },
        "runs of each block": [runs.count(number) for number in range(len(model.layers))],
        "norm classes": [type(norm).__name__ for norm in norms],
        "norm dtypes under autocast": dtypes,
    }


def counted():
    """A model in several dtypes whose values are the same on any machine."""
    model = nn.Module()
    model.weight = nn.Parameter(torch.arange(35.0).reshape(5, 7) / 4)
    for dtype in (torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool):
        model.register_buffer(str(dtype).replace(".", "_"), torch.arange(9).to(dtype))
    return model


def materialize_report():
    weights = {"embed.weight": torch.ones(16, WIDTH), "extra": torch.ones(1)}
    return paraminit.materialize(build_lazily(), weights=weights, threads=1, strict=False)


def plan():
    """A job that does not fit, so that the plan has a suggestion."""
    batch = torch.zeros(4096, dtype=torch.long)
    options = {"world_size": 2, "example_inputs": batch, "device": "cpu"}
    peak = paraminit.plan(Net, **options).per_rank_bytes["peak"]
    return paraminit.plan(Net, memory=peak * 9 // 10, **options)
