"""Saving from GPUs."""

import pytest
import torch

import paraminit
from tests.engines import jobs
from tests.gpu import RANKS, run_on_gpus
from tests.saving.common import assert_same_folder, mixtral
from tests.zero import start_engine, zero_config

ZERO_LAYOUTS = {
    "stage-2": (2, {}),
    "stage-3": (3, {"stage3_param_persistence_threshold": 0}),
    "offloaded": (3, {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}),
}


def stored(model):
    model.requires_grad_(False).model.norm.requires_grad_(True)
    paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.float32)
    return model


def save_under_each_engine(root):
    for engine in ("fsdp2", "fsdp1", "ddp"):
        model = paraminit.prepare(jobs.lazy(mixtral), {"sharding": {"engine": engine}})
        assert next(model.parameters()).is_cuda
        paraminit.save(model, root / engine, dtype=torch.bfloat16)
    paraminit.save(model := paraminit.shard(stored(jobs.lazy())), root / "stored-lazy")
    paraminit.materialize(model)
    paraminit.save(model, root / "stored-filled")


@pytest.mark.parametrize("ranks", [1, 2])
def test_shards_on_gpus_give_the_folder_of_one_process(ranks, tmp_path):
    run_on_gpus(ranks, save_under_each_engine, tmp_path, backend="nccl")
    jobs.plain(mixtral).bfloat16().save_pretrained(tmp_path / "plain")
    stored(jobs.plain()).save_pretrained(tmp_path / "stored")
    for name in ("fsdp2", "fsdp1", "ddp"):
        assert_same_folder(tmp_path / name, tmp_path / "plain")
    for name in ("stored-lazy", "stored-filled"):
        assert_same_folder(tmp_path / name, tmp_path / "stored")


def train_and_save_under_deepspeed(root):
    """Returns the weights that DeepSpeed itself gathers after the step."""
    from deepspeed import zero

    weights = {}
    for name, (stage, options) in ZERO_LAYOUTS.items():
        config = zero_config(stage, "bf16", **options)
        model = paraminit.prepare(jobs.lazy(), {"sharding": {"deepspeed": config}})
        engine, tokens = start_engine(model, config), torch.arange(8, device="cuda")[None]
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        paraminit.save(engine, root / name, max_shard_size="20KB")
        with zero.GatheredParameters(list(model.parameters())):
            weights[name] = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
    return weights


def test_zero_on_gpus_gives_the_folder_of_one_process(tmp_path):
    pytest.importorskip("deepspeed")
    trained = run_on_gpus(RANKS, train_and_save_under_deepspeed, tmp_path, backend="nccl")[0]
    for name, weights in trained.items():
        plain = jobs.plain().bfloat16()
        assert not torch.equal(
            plain.model.embed_tokens.weight, weights["model.embed_tokens.weight"]
        )
        plain.load_state_dict(weights)
        plain.save_pretrained(tmp_path / f"plain-{name}", max_shard_size="20KB")
        assert_same_folder(tmp_path / name, tmp_path / f"plain-{name}")
