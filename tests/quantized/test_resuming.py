"""A QLoRA run saves its adapter alone, and resumes on any number of ranks."""

import shutil
from unittest import mock

import peft
import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from safetensors.torch import load_file

import paraminit
from paraminit.saving.local_tensors import LocalTensor
from tests.converting.common import convert
from tests.engines.jobs import step
from tests.gpu import run_on_gpus
from tests.integrations.trainers import saved
from tests.integrations.trainers.common import TOKENS, be_script
from tests.quantized import jobs
from tests.quantized.test_saving import ENGINES, assert_same_tensors, under

pytestmark = pytest.mark.slow
ADAPTER = "adapter_model.safetensors"


def run(is_enabled, folder, output, engine, resume=False):
    """Returns the outcome, and the bytes that rank 0 read in each streamed save."""
    with saved.counting_what_is_served() as sizes:
        return be_script(jobs.with_trainer, is_enabled, folder, output, engine, {}, resume), sizes


@pytest.mark.parametrize("engine", ENGINES)
def test_a_trainer_saves_no_base_weight_and_resumes(engine, llama, tmp_path):
    def resume(name, ranks, is_enabled=True):
        shutil.copytree(tmp_path / "first/checkpoint-2", tmp_path / name / "checkpoint-2")
        outcome, _ = run_on_gpus(ranks, run, is_enabled, llama, tmp_path / name, engine, True)[0]
        return outcome, load_file(tmp_path / name / "adapter" / ADAPTER)

    first, sizes = run_on_gpus(2, run, True, llama, tmp_path / "first", engine)[0]
    adapter = load_file(tmp_path / "first/adapter" / ADAPTER)
    size = sum(each.nbytes for each in adapter.values())
    assert sizes[0] == sizes[-1] == size and max(sizes) <= 2 * size  # Adam has two moments

    assert "Merged" in convert(
        llama, tmp_path / "merged", "--adapter", tmp_path / "first/checkpoint-2"
    )

    same, resumed = resume("same", 2)
    assert same.watch.losses == first.watch.losses
    assert_same_tensors(resumed, adapter)
    if engine != "fsdp1":  # where the stock code loses the adapter
        assert_same_tensors(resumed, resume("stock", 2, is_enabled=False)[1])

    more, _ = resume("more", 3)
    assert more.watch.fingerprints == same.watch.fingerprints != first.watch.fingerprints
    assert any("AdamW at step 2" in line and "3 ranks" in line for line in more.lines)


def save_whole_state(watch, output, folder, use_orig_params):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=1,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="FULL_STATE_DICT",
        use_orig_params=use_orig_params,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = accelerator.prepare(jobs.load(folder, {}).requires_grad_(False))
    model(TOKENS[:2].cuda())
    accelerator.save_model(model, output)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1_streams_the_state_dict_that_it_would_gather(use_orig_params, llama, tmp_path):
    sizes, _ = saved.run_twice(save_whole_state, tmp_path, llama, use_orig_params)
    saved.assert_same_files(tmp_path / "ours", tmp_path / "plain")
    keys = load_file(tmp_path / "ours" / "model.safetensors")
    assert len(sizes) == 1 and any("absmax" in key for key in keys) == use_orig_params


def by_hand(engine, folder, source, target):
    """Takes a step or loads `source`, and saves. Returns the fingerprints then and a step later."""
    tokens = TOKENS[:2].cuda()  # the same on every rank, so their number changes only the rounding
    with paraminit.enable():
        torch.manual_seed(0)
        model = jobs.load(folder, {})
        model = peft.get_peft_model(model, jobs.adapters(), autocast_adapter_dtype=False)
        model, optimizer = under(engine, model)
    if source:
        paraminit.load(model, source, optimizer=optimizer)
    else:
        step(model, optimizer, tokens)
    with mock.patch.object(
        LocalTensor, "read", autospec=True, side_effect=LocalTensor.read
    ) as read:
        paraminit.save(model, target, optimizer=optimizer)
    assert read.called and all("lora_" in call.args[0].name for call in read.call_args_list)
    before = paraminit.fingerprint(model)
    step(model, optimizer, tokens)
    return before, paraminit.fingerprint(model)


@pytest.mark.parametrize("engine", ENGINES)
def test_save_and_load_with_the_optimizer(engine, llama, tmp_path):
    def launch(ranks, source, name):
        return run_on_gpus(ranks, by_hand, engine, llama, source, tmp_path / name, backend="nccl")[
            0
        ]

    first = launch(2, None, "first")
    assert launch(2, tmp_path / "first", "same") == first != first[::-1]
    assert launch(3, tmp_path / "first", "more")[0] == first[0]
    files = list((tmp_path / "first").rglob("*.safetensors"))
    assert len(files) > 1
    for file in files:
        again = tmp_path / "more" / file.relative_to(tmp_path / "first")
        assert_same_tensors(load_file(again), load_file(file))
