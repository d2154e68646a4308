"""DeepSpeed's own tensor and expert parallelism, on its CUDA path."""

import pytest
import torch

import paraminit
from paraminit import fingerprint
from tests.engines import deepspeed_layouts as kit
from tests.gpu import own_gpu
from tests.gpu.common import devices_of

pytest.importorskip("deepspeed")


@pytest.mark.cuda(ranks=2, backend="nccl")
@pytest.mark.parametrize(
    ("name", "stage"), [("autotp", 2), pytest.param("autoep", 3, marks=pytest.mark.slow)]
)
def test_the_engine_stands_for_the_whole_model(name, stage, tmp_path):
    layout = kit.LAYOUTS[name]
    engine, plain = layout.start(stage, seed=1), layout.plain()
    assert devices_of(engine.parameters()) == {own_gpu()}
    paraminit.load(engine, plain.state_dict())
    assert fingerprint(engine) == fingerprint(plain)

    replicas = engine.data_parallel_group.size()
    for replica in range(replicas):
        (kit.loss_of(plain, kit.tokens_of(replica)) / replicas).backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    engine.backward(kit.loss_of(engine, kit.own_tokens(engine)))
    norm = paraminit.clip_grad_norm_(engine, 1.0)
    torch.testing.assert_close(norm.cpu(), expected, rtol=1e-3, atol=0)
    engine.step()

    paraminit.save(engine, tmp_path)
    saved = type(plain).from_pretrained(tmp_path)
    assert fingerprint(saved) == fingerprint(engine) != fingerprint(plain)
