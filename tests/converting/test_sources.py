"""Checkpoints as trainers leave them give what the scripts that `convert` replaces give."""

import argparse
import os
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import Shard, distribute_tensor

import paraminit
from tests.converting.common import (
    AUTO,
    assert_holds,
    config_of,
    convert,
    edit_config,
    edit_weights,
    refused,
    trained,
    weights,
    write_files,
)
from tests.engines import jobs
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, start_engine, zero_config

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


def train_under_zero3(folder):
    quick_deepspeed()
    engine = start_engine(jobs.plain(), zero_config(3))
    jobs.train_on_all_ranks(engine)
    engine.save_checkpoint(str(folder))
    return paraminit.fingerprint(engine)


def test_a_zero_checkpoint_gives_what_deepspeeds_script_does(tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    expected, _ = run_ranks(2, train_under_zero3, tmp_path / "zero")
    convert("zero", "keys")
    assert_holds("keys", get_fp32_state_dict_from_zero_checkpoint("zero"))
    jobs.plain().config.save_pretrained("zero")  # where Trainer puts it
    for number, source in enumerate(["zero", f"zero/{Path('zero/latest').read_text()}"]):
        convert(source, f"out{number}")
        assert paraminit.fingerprint(AUTO.from_pretrained(f"out{number}")) == expected


def save_shards(root):
    state = paraminit.shard(plainly(llama)).state_dict()
    torch.save(state, root / f"actor/model_world_size_2_rank_{dist.get_rank()}.pt")
    dcp.save({"model": state}, checkpoint_id=root / "checkpoint-1/pytorch_model_fsdp_0")
    writer = dcp.HuggingFaceStorageWriter(str(root / "pieces"), save_distributed=True)
    del state["lm_head.weight"]  # this writer refuses ties
    dcp.save(state, storage_writer=writer)


def test_the_shards_of_fsdp2_are_joined_and_a_missing_one_is_noticed(tmp_path):
    (model := plainly(llama)).save_pretrained("base")
    for home in ("actor/huggingface", "pieces"):
        model.config.save_pretrained(home)
    run_ranks(2, save_shards, tmp_path)
    for name in ("scheduler.pt", "rng_state_0.pth"):
        torch.save({"cpu": torch.get_rng_state()}, f"checkpoint-1/{name}")
    for source, *flags in (["actor"], ["pieces"], ["checkpoint-1", "--model", "base"]):
        convert(source, f"{source}-out", *flags)
        assert_holds(f"{source}-out", weights("base"))
    convert("checkpoint-1/pytorch_model_fsdp_0", "keys")
    assert_holds("keys", model.state_dict())

    os.remove(max(Path("pieces").glob("shard-*")))
    assert "A rank's file is missing" in refused("pieces", "half")
    os.remove("pieces/config.json")
    assert "whether the last rank's file is missing" in refused("pieces", "half")
    for on_mismatch in ("init", "overlap"):
        with pytest.raises(paraminit.WeightsError, match="a rank's file may be missing"):
            paraminit.load(llama(), "pieces", on_mismatch=on_mismatch)
    os.remove("checkpoint-1/pytorch_model_fsdp_0/__1_0.distcp")
    assert "__1_0.distcp" in refused("checkpoint-1", "half")
    os.remove("actor/model_world_size_2_rank_1.pt")
    assert "do not add up" in refused("actor", "half")


def save_each_ranks_file(root):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def save(model, folder, name="pytorch_model_fsdp_0"):
        (root / folder).mkdir(exist_ok=True)
        torch.save(model.state_dict(), root / folder / f"{name}_rank{dist.get_rank()}.bin")

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    save(fully_shard(jobs.plain(jobs.mlp), mesh=mesh), "replicated")
    parallelize_module((model := jobs.plain(jobs.mlp))[0], mesh["tensor"], ColwiseParallel())
    save(fully_shard(model, mesh=mesh["data"]), "split")
    model = FullyShardedDataParallel(jobs.plain(jobs.mlp), device_id=torch.device("cpu"))
    with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        save(model, "fsdp1")
    with model.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        save(model, "local", "pytorch_model_fsdp")


def test_a_file_for_each_rank_is_joined_in_any_layout(tmp_path):
    run_ranks(4, save_each_ranks_file, tmp_path)
    for layout in ("replicated", "split", "fsdp1"):
        flags = [] if layout == "fsdp1" else ["--model", "tests.engines.jobs:mlp"]
        convert(layout, "out", *flags)
        assert_holds("out", jobs.plain(jobs.mlp).state_dict())
    assert "flat parameter" in refused("local", "out")
    os.remove("fsdp1/pytorch_model_fsdp_0_rank1.bin")
    assert "do not add up" in refused("fsdp1", "out")


def save_with_plain_tensors(root):
    rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
    sharded = {"sharded": distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)])}
    for key, shape in (("matrix", (30, 40)), ("bias", (400,)), ("running_mean", (400,))):
        (plain := torch.zeros(shape)).view(-1)[77] = rank
        (root / key).mkdir(exist_ok=True)
        torch.save(sharded | {key: plain}, root / key / f"model_rank{rank}.pt")
    (root / "loader").mkdir(exist_ok=True)
    loader = {"order": torch.arange(5 + rank), "last": torch.ones(1) if rank else None}
    torch.save(sharded | {"loader": loader}, root / f"loader/rank{rank}.pt")
    (root / "stages").mkdir(exist_ok=True)
    torch.save(sharded, root / f"stages/model_world_size_4_rank_{rank}.pt")


def test_the_ranks_files_must_all_be_there_and_agree_in_every_plain_weight(tmp_path):
    run_ranks(2, save_with_plain_tensors, tmp_path)
    for key in ("matrix", "bias"):
        assert f"different values for {key}" in refused(key, "out")
    assert "the file of rank 2 is missing" in refused("stages", "out")
    assert "loader.order" in convert("loader", "out")
    assert_holds("out", {"sharded": torch.ones(4, 4)})
    convert("running_mean", "out")
    assert_holds("out", {"sharded": torch.ones(4, 4), "running_mean": torch.zeros(400)})


def test_a_trainers_save_loses_its_optimizer():
    state = jobs.plain(jobs.mlp).state_dict()
    optimizer = {"state": {"0.weight": {"exp_avg": torch.ones(7, 5)}}}
    dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id="in")
    for name, flags in {"keys": [], "built": ["--model", "tests.engines.jobs:mlp"]}.items():
        assert "optimizer state: optimizer.state.0.weight.exp_avg" in convert("in", name, *flags)
        assert_holds(name, state)


def test_a_module_that_is_named_like_an_optimizer_is_kept():
    state = {"net.weight": torch.ones(2), "net.optim.weight": torch.zeros(2)}
    save_file(state | {"optimizer.state.bias": torch.ones(3)}, "in.safetensors")
    convert("in.safetensors", "out")
    assert_holds("out", state | {"optimizer.state.bias": torch.ones(3)})


def test_a_lightning_checkpoint_gives_the_model_inside_its_module():
    (model := llama()).save_pretrained("base")
    state = {f"net._orig_mod.{key}": value for key, value in model.state_dict().items()}
    checkpoint = {
        "state_dict": state | {"loss.weight": torch.ones(3)},
        "optimizer_states": [stepped(model)],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": {"args": argparse.Namespace(lr=1), "prior": torch.ones(4)},
    }
    torch.save(checkpoint, "last.ckpt")
    assert "1 unused: loss.weight" in refused("last.ckpt", "out", "--model", "base")
    said = convert("last.ckpt", "out", "--model", "base", "--rename", "loss=None")
    assert_holds("out", weights("base"))
    assert "trainer state: callbacks.ModelCheckpoint.best_model_score" in said
    assert "--rename asks: loss.weight" in said


def test_of_several_state_dicts_none_is_dropped_unasked():
    first, second = (torch.nn.Linear(2, 2).state_dict() for _ in range(2))
    torch.save({"model": first, "ema": second, "step": torch.tensor(7)}, "in.pt")
    convert("in.pt", "both")
    assert set(weights("both")) == {"model.weight", "model.bias", "ema.weight", "ema.bias"}
    convert("in.pt", "ema", "--rename", r"^model\.=None")
    assert_holds("ema", second)
    torch.save({"models": [first], "step": 7}, "list.pt")
    convert("list.pt", "list")
    assert_holds("list", first)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"step": 7}, "no weights"),
        ({"layer.weight": torch.ones(0)}, "ZeRO-3"),
        ({"_flat_param": torch.ones(5)}, "flat parameter"),
    ],
)
def test_a_source_without_usable_weights_leaves_the_target_alone(state, cause):
    paraminit.save(torch.nn.Linear(2, 2), "out")
    torch.save(state, "in.pt")
    assert cause in refused("in.pt", "out")


@pytest.mark.parametrize("flags", [[], ["--model", "in"]])
def test_a_quantized_folder_becomes_a_plain_one(flags):
    (model := llama()).save_pretrained("in")
    codes = weights("in")[key := "model.layers.0.mlp.up_proj.weight"].to(torch.float8_e4m3fn)
    edit_weights("in", {key: codes, f"{key}_scale_inv": torch.full((1, 1), 2.0)})
    edit_config("in", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    convert("in", "out", *flags)
    model.get_parameter(key).data = codes.float() * 2
    assert_same(AUTO.from_pretrained("out"), model)


def test_a_quantization_config_is_removed_at_any_depth():
    write_files("in", {"config.json": "{}", "hf_quant_config.json": "{}"})
    edit_config("in", text_config={"size": 4, "quantization_config": {"quant_method": "fp8"}})
    codes = torch.ones(4, 4).to(torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale_inv": torch.ones(1, 1)}, "in/model.safetensors")
    convert("in", "out")
    assert config_of("out") == {"text_config": {"size": 4}}
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"trainable_token_indices": [1, 5]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_state_dict_of_a_lora_run_gives_the_adapter_that_peft_saves(options):
    llama(attention_bias=True).save_pretrained("base")
    model = trained(AUTO.from_pretrained("base"), "expected", **options)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    os.mkdir("run")
    torch.save(state, "run/pytorch_model.bin")  # as Accelerate's save_state does
    assert "no adapter_config.json" in refused("run", "out")
    model.peft_config["default"].save_pretrained("run")
    assert "Left out, as the base model's" in convert("run", "out")
    assert_holds("out", weights("expected", "adapter_model"), "adapter_model")
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_lora_run_keeps_an_embedding_that_was_resized():
    llama().save_pretrained("base")
    (model := AUTO.from_pretrained("base")).resize_token_embeddings(104, mean_resizing=False)
    torch.save(trained(model, "expected").state_dict(), "run.pt")
    convert("run.pt", "out", "--model", "expected")
    assert_holds("out", weights("expected", "adapter_model"), "adapter_model")


@pytest.mark.parametrize("base_is", ["named by the config", "named by the flag", "gone"])
def test_a_lora_run_keeps_the_base_weights_that_it_trained(base_is):
    llama().bfloat16().save_pretrained("base")
    model = trained(AUTO.from_pretrained("base", dtype=torch.float32), "run")
    keys = set(weights("run", "adapter_model"))
    os.remove("run/adapter_model.safetensors")
    changed = ["model.norm.weight", "model.layers.1.self_attn.q_proj.base_layer.weight"]
    for name in changed:  # by less than the base's dtype can show
        model.get_base_model().get_parameter(name).data.view(-1)[20] *= 1.001
    torch.save(model.state_dict(), "run/pytorch_model.bin")
    os.rename("base", base := "base" if base_is == "named by the config" else "moved")
    said = convert("run", "out", *(["--model", base] if base_is == "named by the flag" else []))
    if base_is == "gone":
        assert "could not be compared" in said
    else:
        assert weights("out", "adapter_model").keys() - keys == {
            f"base_model.model.{name}" for name in changed
        }
    again = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base, dtype=torch.float32), "out")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def adapted_llama():
    return trained(AUTO.from_pretrained("base"))


def test_a_function_may_give_the_adapters_config():
    llama().save_pretrained("base")
    torch.save(trained(AUTO.from_pretrained("base"), "expected").state_dict(), "run.pt")
    convert("run.pt", "out", "--model", f"{__name__}:adapted_llama")
    assert_holds("out", weights("expected", "adapter_model"), "adapter_model")
    assert config_of("out", "adapter_config.json")["r"] == 2
