"""On one process, the steps that `prepare` orders give the same model in any order."""

import copy
import itertools
import pickle

import pytest
import torch

import paraminit
from tests.oracle import lazily, llama, plainly

TOKENS = torch.arange(8)[None]
STEPS = {
    "norms": paraminit.apply_fast_norms,
    # The hook stores the norms' weights too, so two steps change one module's class.
    "storage": lambda model: paraminit.apply_layerwise_upcasting_hook(
        model.model.layers[0].requires_grad_(False), torch.float8_e4m3fn, torch.float32
    ),
    "checkpointing": paraminit.apply_block_checkpointing,
    "values": paraminit.materialize,
}


@pytest.mark.parametrize("order", list(itertools.permutations(STEPS)), ids="-".join)
@pytest.mark.quick_cases("^(norms-storage|values-checkpointing|storage-values|checkpointing-norms)")
def test_any_order_gives_one_model_that_can_be_copied_and_pickled(order):
    model, expected = lazily(llama), plainly(llama)
    STEPS["storage"](expected)
    for step in order:
        STEPS[step](model)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(TOKENS).logits, expected(TOKENS).logits)
