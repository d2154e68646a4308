"""Small models, and the plain-PyTorch oracle for stored weights."""

import copy
import math

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from paraminit import apply_layerwise_upcasting

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(weight, storage=E4M3, dim=0):
    """`weight` rounded to `storage`, with the least power of two per channel that makes it fit."""
    channels = []
    for channel in weight.detach().double().unbind(dim):
        peak = channel.abs().max().item()
        scale = 2.0 ** math.ceil(math.log2(peak / torch.finfo(storage).max)) if peak else 1.0
        channels.append((channel / scale).float().to(storage).double() * scale)
    return torch.stack(channels, dim).to(weight.dtype)


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        assert actual[key].dtype == value.dtype, key
        assert torch.equal(actual[key], value), key


def cast_with_twin(model, storage=E4M3, compute=torch.float32, **options):
    """Cast `model`, and return a stock copy that has the same values."""
    twin = copy.deepcopy(model)
    assert apply_layerwise_upcasting(model, storage, compute, **options).cast
    twin.load_state_dict(model.state_dict())
    return twin


def conv1d(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    return Conv1D(outputs, inputs)


class Block(nn.Module):
    """Frozen layers of sizes that no world size divides, beside a trainable adapter."""

    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)
        self.up = conv1d(width, 17)
        self.grouped = nn.ConvTranspose1d(4, 6, 1, groups=2)
        self.down = nn.Linear(17, width)
        self.gate = nn.Linear(width, 1)
        # Rows of very different sizes, so that a scale found on part of a channel is wrong.
        self.up.weight.data.mul_(torch.logspace(0, -3, width).unsqueeze(1))
        self.requires_grad_(False)
        self.adapter = nn.Linear(width, width, bias=False)

    def forward(self, x):
        x = x + self.adapter(x)
        x = x + self.attention(x, x, x)[0]
        return x + self.down(self.grouped(self.up(x))[:, 1:5].tanh()) * self.gate(x)


class Net(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.embed = nn.Embedding(11, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x).float().square().mean()


def net(seed=0):
    torch.manual_seed(seed)
    return Net()


def stored(seed=0, storage=E4M3, compute=torch.float32):
    model = net(seed)
    apply_layerwise_upcasting(model, storage, compute)
    return model


def batch(seed=0):
    return torch.randint(11, (2, 4), generator=torch.Generator().manual_seed(seed))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def saved_bytes(output):
    """The floating memory that the autograd graph behind `output` keeps alive."""
    storages, seen, nodes = {}, set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [parent for parent, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in tree_leaves([saved, getattr(node, "saved_tensors", ())]):
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_floating_point():
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())
