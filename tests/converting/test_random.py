"""A random checkpoint gives what the stock libraries give, or an error and no folder."""

import copy
import random
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.converting.common import AUTO, run, trained, weights
from tests.oracle import llama

LAYER = "model.layers.0.mlp.up_proj"
# What is done to the state dict, and whether the conversion must still succeed.
EDITS = {
    "none": ({}, None, True),
    "prediction layer": ({"mtp.fc.weight": (6, 32)}, None, True),
    "surplus block": ({"model.layers.1.mlp.up_proj.weight": (50, 32)}, None, False),
    "surplus bias": ({f"{LAYER}.bias": (50,)}, None, False),
    "missing layer": ({}, f"{LAYER}.weight", False),
    "missing norm": ({}, "model.norm.weight", False),
    "half a tensor": ({f"{LAYER}.weight": (25, 32)}, None, False),
}
ADAPTERS = [
    None,
    {"target_modules": "all-linear"},
    {"use_dora": True},
    {"modules_to_save": ["norm"], "use_rslora": True},
    {"target_modules": ["lm_head"]},
]


def write_safetensors(state, ranks):
    for rank in range(ranks):
        part = {key: state[key].clone() for key in list(state)[rank::ranks]}
        save_file(part, f"in/model-{rank + 1:05}-of-{ranks:05}.safetensors")


def write_pickle(state, ranks):
    optimizer = {"state": {0: {"exp_avg": torch.ones(3, 3)}}, "param_groups": [{"lr": 1}]}
    torch.save({"state_dict": state, "optimizer": optimizer, "step": torch.tensor(3)}, "in/last.pt")


def write_distributed(state, ranks):
    dcp.save({"app": {"model": state}}, checkpoint_id="in")


def write_pieces(state, ranks):
    """As `HuggingFaceStorageWriter(save_distributed=True)` does on each rank."""
    for rank in range(ranks):
        parts = {key: value.chunk(ranks)[rank].clone() for key, value in state.items()}
        places = ",".join(
            f'"{key}": {{"saved_offsets": {[rank * len(value.chunk(ranks)[0]), 0][: value.ndim]}}}'
            for key, value in state.items()
        )
        name = f"in/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(parts, name, {"DCP_SHARDING_INFO": f"{{{places}}}"})


def write_zero3(state, ranks):
    """The entries of DeepSpeed's files that `zero_to_fp32.py` reads."""
    shapes = {key: value.shape for key, value in state.items()}
    flat = [torch.cat([v.flatten(), v.new_zeros(-v.numel() % ranks)]) for v in state.values()]
    for rank in range(ranks):
        name = f"in/zero_pp_rank_{rank}_mp_rank_00"
        model = {"module": {}, "buffer_names": [], "param_shapes": [shapes]}
        torch.save(model, f"{name}_model_states.pt")
        groups = [torch.cat([each.chunk(ranks)[rank] for each in flat])]
        optimizer = {"partition_count": ranks, "fp32_flat_groups": groups}
        torch.save({"optimizer_state_dict": optimizer}, f"{name}_optim_states.pt")


def stock(model, dtype, adapter):
    """The tensors from `from_pretrained`, PEFT's merge and `save_pretrained`."""
    model.save_pretrained("plain")
    model = AUTO.from_pretrained("plain", dtype=dtype)
    if adapter:
        if adapter.get("target_modules") == ["lm_head"]:  # as PEFT's warning advises
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model = peft.PeftModel.from_pretrained(model, "adapter").merge_and_unload()
    model.save_pretrained("expected")
    return weights("expected")


WRITERS = [write_safetensors, write_pickle, write_distributed, write_pieces, write_zero3]
SEEDS = [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 400))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_is_the_stock_libraries_or_an_error(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    tie = choose(["untied", "stored once", "stored twice"])
    stored = choose([torch.float32, torch.bfloat16, torch.float16])
    model = llama(num_hidden_layers=1, tie_word_embeddings=tie != "untied").to(stored)
    model.config.save_pretrained("in")

    edit = choose([*EDITS, "missing file", *["none", "prediction layer"] * 3])
    shapes, removed, must_succeed = EDITS.get(edit, ({}, None, False))
    added = {key: torch.randn(shape, dtype=stored) for key, shape in shapes.items()}
    left_out = (removed, "lm_head.weight" if tie == "stored once" else None)
    state = {key: each for key, each in model.state_dict().items() if key not in left_out} | added
    prefix = choose(["", "module.", "_orig_mod.", "model.", "policy.net."])
    choose(WRITERS)({prefix + key: each for key, each in state.items()}, choose([1, 2, 3]))
    if edit == "missing file":
        max(path for path in Path("in").iterdir() if path.name != "config.json").unlink()

    asked, adapter = choose([None, "float32", "bfloat16"]), choose(ADAPTERS)
    flags = ["--dtype", asked] if asked else []
    if adapter:
        trained(copy.deepcopy(model), "adapter", **adapter)
        flags += ["--adapter", "adapter"]
        must_succeed |= edit == "missing norm" and "modules_to_save" in adapter  # it has the norm
    status, said = run("in", "out", *flags)

    assert status == (0 if must_succeed else 2), said
    if must_succeed:
        dtype = getattr(torch, asked) if asked else stored
        expected = stock(model, dtype, adapter) | {key: t.to(dtype) for key, t in added.items()}
        torch.testing.assert_close(weights("out"), expected, rtol=0, atol=0)
    else:
        assert not Path("out").exists()
