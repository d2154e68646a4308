import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from paraminit import apply_block_checkpointing
from paraminit.simulate.fake import NeedsValuesError, fake_run
from tests.recompute.models import Toy, assert_equal, build

X = torch.ones(4, 8)


def test_the_model_and_the_generator_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Toy(1)).eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with fake_run(model, X) as run:
        assert run.model.training
        run.backward(run.forward())
        assert all(p.grad.shape == p.shape for p in run.model.parameters())
    assert_equal(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training and all(p.grad is None for p in model.parameters())


def test_the_twin_keeps_ties_frozen_weights_and_hooks():
    model, batch = build("llama", layers=1, tie_word_embeddings=True)
    model.model.norm.requires_grad_(False)
    model.lm_head.register_forward_hook(lambda module, args, output: output[..., :7])
    with fake_run(model, batch["input_ids"]) as run:
        assert run.model.lm_head.weight is run.model.model.embed_tokens.weight
        assert not run.model.model.norm.weight.requires_grad
        assert run.forward().logits.shape == (4, 32, 7)


def test_a_real_tensor_that_the_model_reaches_is_not_written():
    count, model = torch.zeros(()), nn.Linear(8, 8)
    model.register_forward_hook(lambda module, args, output: output * count.add_(1))
    with fake_run(model, X) as run:
        run.forward()
    assert count == 0


class Branching(nn.Linear):
    def forward(self, x, mix):
        positions = torch.arange(len(x), dtype=x.dtype)
        if mix:
            positions += x[:, 0]
        return x[: int(positions.max())] if torch.rand([]) < 2 else x


def test_values_are_known_until_a_fake_tensor_is_mixed_in():
    with fake_run(Branching(8, 8), (X, False)) as run:
        assert len(run.forward()) == 3
    with pytest.raises(NeedsValuesError), fake_run(Branching(8, 8), (X, True)) as run:
        run.forward()


def test_measuring_does_not_keep_the_model_alive():
    model = Toy(2)
    apply_block_checkpointing(model, budget="1MB", example_inputs=X)
    gc.disable()
    try:
        apply_block_checkpointing(model, budget="1MB", example_inputs=X)
        watched = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
        del model
        assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()
