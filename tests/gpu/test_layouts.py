"""Tensor and expert parallelism through `prepare`."""

import pytest
import transformers

import paraminit
from tests.gpu import SIMULATED, own_gpu
from tests.gpu.common import devices_of
from tests.oracle import lazily, plainly
from tests.recipe import layouts
from tests.recipe.test_rollback import FILLING, fail_at


@pytest.mark.cuda(ranks=2)
@pytest.mark.parametrize(("build", "tp", "ep"), [(layouts.llama, 2, 1), (layouts.mixtral, 1, 2)])
def test_a_split_model_trains_on_its_gpus_and_is_saved_whole(build, tp, ep, tmp_path):
    model, config = lazily(build), {"sharding": {"tensor_parallel": tp, "expert_parallel": ep}}
    fail_at(FILLING, model, config, rank=1)
    paraminit.prepare(model, config)
    assert devices_of([*model.parameters(), *model.buffers()]) == {own_gpu()}
    layouts.assert_trains_as(model, plainly(build), tp, own_gpu(), 1e-5 if SIMULATED else 1e-3)
    paraminit.save(model, tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert paraminit.fingerprint(saved) == paraminit.fingerprint(model)
