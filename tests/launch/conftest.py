from argparse import Namespace

import pytest
import torch

from paraminit import fingerprint
from tests.launch.running import STEPS, import_train
from tests.ranks import run_ranks


def train_plainly():
    """train.py's defaults with stock PyTorch in one process. Only the data and sizes are shared."""
    train = import_train()
    config = train.load_config("tiny")
    corpus = train.Corpus(
        Namespace(text=None, tokenizer=None, length=32, batch_size=8, seed=0), config
    )
    torch.manual_seed(0)
    model = train.construct(config)
    digest, losses = fingerprint(model), {}
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        tokens, _ = corpus.next_batch(0, 1)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * min(step / 3, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return Namespace(fingerprint=digest, losses=losses, weights=model.state_dict())


@pytest.fixture(scope="session")
def plain():
    return run_ranks(1, train_plainly, backend=None)[0]
