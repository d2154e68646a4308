import torch
from torch import nn

from tests.oracle import plainly


class Net(nn.Module):
    """Uneven sizes, a tie, and buffers of both kinds."""

    def __init__(self, vocab=11, classes=3):
        super().__init__()
        self.embed = nn.Embedding(vocab, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(2)
        )
        self.head = nn.Linear(6, classes)
        self.decoder = nn.Linear(6, vocab, bias=False)
        self.decoder.weight = self.embed.weight
        self.register_buffer("table", torch.arange(5.0).exp(), persistent=False)


def trained(build=Net, seed=99):
    """A model whose every entry differs from any constructor's."""
    torch.manual_seed(seed)
    model = build()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_() if tensor.is_floating_point() else tensor.add_(5)
    return model


def state_of(model, without=()):
    return {k: v.clone() for k, v in model.state_dict().items() if not k.startswith(without)}


def loaded_plainly(build, *states):
    model = plainly(build)
    for state in states:
        model.load_state_dict(state, strict=False)
    return model
