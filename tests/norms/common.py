import torch
from torch import nn

from paraminit import apply_fast_norms, apply_low_precision_norms

# Each takes an input of SHAPE.
SHAPE = (2, 8, 3, 8)
STOCK = {
    "group": lambda **kw: nn.GroupNorm(2, 8, **kw),
    "group-no-affine": lambda **kw: nn.GroupNorm(2, 8, affine=False, **kw),
    "layer": lambda **kw: nn.LayerNorm(8, **kw),
    "layer-no-bias": lambda **kw: nn.LayerNorm(8, bias=False, **kw),
    "layer-no-affine": lambda **kw: nn.LayerNorm((3, 8), elementwise_affine=False, **kw),
    "rms": lambda **kw: nn.RMSNorm(8, **kw),
    "rms-2d": lambda **kw: nn.RMSNorm((3, 8), eps=0.1, **kw),
    "rms-no-affine": lambda **kw: nn.RMSNorm(8, elementwise_affine=False, **kw),
}


class HandRMSNorm(nn.Module):
    def __init__(self, width=8, offset=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.offset = 1e-6, offset

    def forward(self, x, residual=None):
        rows = x.float() if residual is None else (x + residual).float()
        rows = rows / (rows.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return (rows * (self.offset + self.weight.float())).to(x.dtype)


def scramble(module):
    """Ones and zeros would hide a lost weight or bias."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    return module


def mixed_model():
    return nn.Sequential(
        nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.LayerNorm(8), nn.RMSNorm(8), HandRMSNorm(offset=1.0)
    )


def sample(shape=SHAPE, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def output_and_gradients(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return y, *torch.autograd.grad(y, leaves, sample(y.shape, seed=2).to(y))


def saved_bytes(module, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(x.detach().requires_grad_())
    return sum(storages.values())


def change(model):
    """Both changes, to a `mixed_model`."""
    assert len(apply_fast_norms(model).kernels) == 4
    assert len(apply_low_precision_norms(model).kernels) == 3


def shard_and_change(model, change_first):
    from torch.distributed.fsdp import fully_shard

    if change_first:
        change(model)
    for module in (model[2], model[4], model):
        fully_shard(module)
    if not change_first:
        change(model)
