"""A model of three layers with one shape, in which a mix-up of parameters would go unnoticed."""

import copy

import pytest
import torch
from torch import nn

import paraminit
from paraminit.ranks.dtensor import local
from paraminit.resuming.saved import map_leaves


def layers(seed=0, width=5, depth=3):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def train(model, optimizer, steps=2):
    """Every rank takes the same batch. Returns the last output."""
    like = next(model.parameters())
    for step in range(steps):
        inputs = torch.linspace(-1, step, 10).view(2, 5).to(like.device, like.dtype)
        output = model(inputs)
        if hasattr(model, "backward"):
            model.backward(output.square().mean())
            model.step()
        else:
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return output.detach()


def started(make=torch.optim.AdamW, seed=0, steps=2):
    model = layers(seed)
    optimizer = make(model.parameters())
    if steps:
        train(model, optimizer, steps)
    return model, optimizer


def snapshot(model, optimizer):
    """This rank's weights, and its state and settings by parameter name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    found = {
        names[parameter]: {
            "weight": parameter,
            "state": optimizer.state.get(parameter, {}),
            "settings": {k: v for k, v in group.items() if k not in ("params", "param_names")},
        }
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    return map_leaves(found, _comparable)


def _comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, getattr(value, "placements", None), local(value).tolist()
    return copy.deepcopy(value)


def assert_refused(model, optimizer, checkpoint, match, error=paraminit.WeightsError):
    before = snapshot(model, optimizer)
    with pytest.raises(error, match=match):
        paraminit.load(model, checkpoint, optimizer=optimizer)
    assert snapshot(model, optimizer) == before


class Factored(torch.optim.Optimizer):
    """Its state is of the kinds that 8-bit optimizers and Shampoo have, on any tensor's shard."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                gradient, state = local(parameter.grad), self.state[parameter]
                norm = state.get("factors", [0])[0] + gradient.norm()
                state["factors"] = [norm, gradient.flatten()[:2].clone(), None]
                state["codes"] = gradient.sign().to(torch.int8) + state.get("codes", 0)
                state["columns"] = parameter.grad.sum(0)
                state["step"] = state.get("step", 0) + 1
                local(parameter).sub_(state["codes"] * group["lr"] / (1 + norm) / state["step"])
