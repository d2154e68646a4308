"""QLoRA on GPUs, with and without the line."""

import itertools
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import paraminit
from paraminit.integrations.trainers import handover
from paraminit.weights.files import FileTensor
from tests.engines.jobs import mesh_of
from tests.gpu import SIMULATED, run_on_gpus
from tests.integrations.trainers.common import TOKENS, be_script, rank, save_llama, size_of
from tests.oracle import lazily, plainly
from tests.quantized import jobs
from tests.weights.deferral.common import counting_reads
from tests.zero import start_engine, zero_config

LAUNCH = Path(__file__).parents[2] / "launch"
SCRIPTS = {"trainer": jobs.with_trainer, "sft": jobs.with_sft_trainer}
ENGINES = ["fsdp2", "fsdp1", "zero3"]
QUICK = ("trainer", "fsdp2", 2, False)


def publish(folder, target, **options):
    with torch._dynamo.config.patch(disable=True):
        jobs.load(folder, options).save_pretrained(target)
    return str(target)


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    folder = publish(llama, tmp_path_factory.mktemp("published"))
    jobs.copy_tokenizer(llama, folder)
    return folder


@pytest.mark.parametrize(
    ("script", "engine", "ranks", "is_published"),
    [
        pytest.param(*case, marks=() if case == QUICK else pytest.mark.slow)
        for case in itertools.product(SCRIPTS, ENGINES, (2, 3), (False, True))
    ],
)
def test_the_line_changes_only_what_a_rank_reads(
    script, engine, ranks, is_published, llama, request, tmp_path
):
    folder = request.getfixturevalue("published") if is_published else llama
    options = None if is_published else {}
    for outcome in jobs.with_and_without(SCRIPTS[script], ranks, folder, tmp_path, engine, options):
        assert 0 < outcome.read / size_of(folder) <= 1.1 / ranks


@pytest.mark.slow
@pytest.mark.parametrize("engine", [*ENGINES, "fsdp2-efficient", "fsdp1-efficient", "zero2", "ddp"])
def test_fp4_without_double_quantization_under_every_engine(engine, llama, tmp_path):
    options = {"kind": "fp4", "double": False}
    jobs.with_and_without(jobs.with_trainer, 2, llama, tmp_path, engine, options)


def run_example(*arguments):
    torch._dynamo.config.disable = SIMULATED
    sys.argv[1:] = map(str, arguments)
    with counting_reads() as sizes:
        runpy.run_path(str(LAUNCH / "examples" / "qlora.py"), run_name="__main__")
    return sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--deepspeed", LAUNCH / "zero" / "stage3.json"]])
def test_the_example_saves_a_trained_adapter(flags, llama, tmp_path):
    read = run_on_gpus(2, run_example, llama, "--output", tmp_path, *flags)
    assert max(read) <= 0.55 * size_of(llama)
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert adapter and all(tensor.any() for tensor in adapter.values())


def sharded(model, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return model


def state_of(model):
    state = {name: p.to_local().cpu() for name, p in model.named_parameters()}
    return jobs.as_bytes(state | jobs.scales_of(model))


def by_hand(folder, other, options):
    """Returns the bytes read in a block, and under the line."""
    expected, read = state_of(sharded(jobs.load(folder, options))), []
    with counting_reads() as sizes:
        with paraminit.InitContext(lazy=True):
            model = jobs.load(folder, options)
        paraminit.materialize(sharded(model))
    read.append(sum(sizes))
    torch.testing.assert_close(state_of(model), expected)
    with counting_reads() as sizes, paraminit.enable():
        torch.testing.assert_close(state_of(sharded(jobs.load(folder, options))), expected)
    read.append(sum(sizes))

    with paraminit.enable():  # one rank has filled its model already
        model = jobs.load(folder, options)
        if rank() == 0:
            model(torch.zeros(1, 2, dtype=torch.long, device=model.device))
        torch.testing.assert_close(state_of(sharded(model)), expected)

    own = [folder, other][rank()]  # plainly, each rank has the scales of its own checkpoint
    expected = state_of(sharded(jobs.load(own, options)))
    with paraminit.enable():
        torch.testing.assert_close(state_of(sharded(jobs.load(own, options))), expected)
    dist.barrier()
    return read


def merged_in_a_block(folder):
    """The weights that are quantized again are themselves computed on the GPU."""

    def merged():
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(jobs.load(folder, {}), config).merge_and_unload()

    model, plain = lazily(merged), plainly(merged)
    paraminit.materialize(model)
    torch.testing.assert_close(jobs.as_bytes(model.state_dict()), jobs.as_bytes(plain.state_dict()))


def test_a_merge_in_a_block_gives_the_plain_codes(llama):
    run_on_gpus(1, merged_in_a_block, llama, backend="nccl")


def changed_before_sharding(watch, folder, adapter):
    """Returns the bytes that each change reads."""

    def with_dora(model):
        return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", use_dora=True))

    changes = {
        "adapter": lambda model: PeftModel.from_pretrained(model, adapter, torch_device="cpu"),
        "own adapter": lambda model: model.load_adapter(adapter),
        "resize": lambda model: model.resize_token_embeddings(140),
        "dora": with_dora,
    }
    for name, change in changes.items():
        model = jobs.load(folder, {})
        with counting_reads() as sizes:
            change(model)
        watch.weights[name] = sum(sizes)
    with mock.patch.object(handover, "_WORTH_TELLING", 1):
        handover.announce(sharded(model), handover.world())


def test_loading_an_adapter_reads_no_weight_and_the_log_names_what_does(llama, tmp_path):
    get_peft_model(jobs.load(llama, {}), jobs.adapters()).save_pretrained(tmp_path)
    call = be_script, changed_before_sharding, True, llama, str(tmp_path)
    first, _ = run_on_gpus(2, *call, backend="nccl")
    read, embedding = first.watch.weights, 131 * 72 * 4
    adapter = (tmp_path / "adapter_model.safetensors").stat().st_size
    assert read["adapter"] <= adapter and read["own adapter"] <= adapter
    assert read["resize"] == 2 * embedding
    assert "the script had a rank compute" in first.lines[-1]


def under_zero_3(folder, options):
    """Returns the bytes that a block reads, eagerly and when it leaves the fill to the engine."""
    config, tokens, read = zero_config(3, "bf16"), TOKENS[:2].cuda(), []

    def state_after(model):
        model.lm_head.requires_grad_(True)
        engine = start_engine(model, config)
        return jobs.as_bytes(jobs.scales_of(model)), engine(tokens).logits

    expected = state_after(jobs.load(folder, options).requires_grad_(False))
    for lazy in (False, True):
        with counting_reads() as sizes:
            with paraminit.InitContext(deepspeed=config, lazy=lazy):
                model = jobs.load(folder, options).requires_grad_(False)
            torch.testing.assert_close(state_after(model), expected, rtol=0, atol=0)
        read.append(sum(sizes))
    return read


@pytest.mark.slow
def test_a_block_for_zero_3_quantizes_by_partition(llama):
    for read in run_on_gpus(2, under_zero_3, llama, {}, backend="nccl"):
        assert max(read) <= 0.55 * size_of(llama)


@pytest.mark.slow
def test_a_block_for_zero_3_reads_stored_scales_by_share(published):
    for read in run_on_gpus(2, under_zero_3, published, None, backend="nccl"):
        assert max(read) <= 0.55 * size_of(published)


def test_ranks_share_scales_only_of_weights_that_are_proved_equal(llama, tmp_path):
    other = save_llama(tmp_path, **jobs.SIZES, initializer_range=0.05)
    for read in run_on_gpus(2, by_hand, llama, other, {}, backend="nccl"):
        assert max(read) <= 0.55 * size_of(llama)


def test_ranks_share_stored_scales_only_if_those_are_proved_equal(published, tmp_path):
    other = save_llama(tmp_path / "16", **jobs.SIZES, initializer_range=0.05)
    other = publish(other, tmp_path / "4")
    for read in run_on_gpus(2, by_hand, published, other, None, backend="nccl"):
        assert max(read) <= 0.55 * size_of(published)


def with_replicas(folder):
    """Returns the bytes read, after a try in which one rank cannot read its share of the scales."""
    mesh, read = mesh_of(replicas=2, shards=2), FileTensor.read
    expected = state_of(sharded(jobs.load(folder, None), mesh=mesh))

    def fail_on_scales(self, region, out):
        if rank() == 1 and self.dtype == torch.float32:
            raise OSError("the disk is gone")
        read(self, region, out)

    with paraminit.enable():
        model = jobs.load(folder, None)
        with mock.patch.object(FileTensor, "read", fail_on_scales):
            with pytest.raises(Exception, match="the disk is gone"):
                sharded(model, mesh=mesh)
        with counting_reads() as sizes:
            model = sharded(jobs.load(folder, None), mesh=mesh)
            torch.testing.assert_close(state_of(model), expected)
    return sum(sizes)


@pytest.mark.slow
def test_replicas_share_stored_scales_and_fail_together(llama, tmp_path):
    folder = publish(llama, tmp_path, double=False)
    assert max(run_on_gpus(4, with_replicas, folder, backend="nccl")) <= 0.5 * size_of(folder)
