"""With the line, trainers write the files that they write without it, and gather nothing."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers import Trainer

import paraminit
from paraminit.integrations.trainers import saving
from paraminit.saving import serving
from tests.engines.deepspeed_layouts import LAYOUTS, forget_groups
from tests.gpu import run_on_gpus
from tests.integrations.trainers import saved
from tests.integrations.trainers.common import SIZES, WORDS, be_script, rank, size_of
from tests.integrations.trainers.saved import (
    assert_same_files,
    run_twice,
    trainer_for,
    with_accelerate,
    with_adapter,
    with_trainer,
)
from tests.integrations.trainers.scripts import causal_lm
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed

slow = pytest.mark.slow
ENGINES = ("fsdp2", "fsdp1", "zero3")
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def cases(*axes, quick=()):
    product = itertools.product(*axes)
    return [pytest.param(*case, marks=() if case in quick else slow) for case in product]


def compare(script, root, *args, **kwargs):
    sizes, _ = run_twice(script, root, *args, **kwargs)
    assert_same_files(root / "ours", root / "plain")
    return sizes


@pytest.mark.parametrize(
    ("engine", "bf16", "ranks"),
    cases(ENGINES, (False, True), (2, 3), quick=[("fsdp1", True, 2), ("zero3", True, 2)]),
)
def test_trainer_writes_the_same_files(engine, bf16, ranks, tied_llama, tmp_path):
    sizes = compare(with_trainer, tmp_path, tied_llama, engine, bf16=bf16, ranks=ranks)
    assert len(sizes) == (2 if engine == "zero3" else 4) and all(sizes)


@pytest.mark.parametrize(("engine", "bf16"), cases(ENGINES, (False, True), quick=[("fsdp2", True)]))
def test_saving_an_adapter_moves_no_base_weight(engine, bf16, llama, tmp_path):
    # Without the line, rank 0 alone would gather an FSDP1 unit of `modules_to_save`, and hang.
    load = functools.partial(with_adapter, whole=()) if engine == "fsdp1" else with_adapter
    sizes = compare(with_trainer, tmp_path, llama, engine, load=load, bf16=bf16)
    adapter = load_file(tmp_path / "ours/final/adapter_model.safetensors")
    assert sizes[0] == sizes[-1] == sum(each.nbytes for each in adapter.values())


@pytest.mark.parametrize(
    ("engine", "backend"), cases(ENGINES, ("nccl", "cpu:gloo,cuda:nccl"), quick=[("fsdp2", "nccl")])
)
def test_accelerate_writes_the_same_files(engine, backend, tied_llama, tmp_path):
    sizes = compare(with_accelerate, tmp_path, tied_llama, engine, backend=backend, ranks=3)
    assert len(sizes) == (2 if engine == "zero3" else 4) and all(sizes)


def with_whole_head(watch, output, folder):
    trainer = trainer_for(watch, folder, output, "fsdp1", load=with_adapter)
    trainer.train()
    gathered = trainer.accelerator.get_state_dict(trainer.model)
    if rank() == 0:
        found = load_file(output / "checkpoint-2/adapter_model.safetensors")
        expected = {
            key.replace(".modules_to_save", "").replace(".default", ""): value
            for key, value in gathered.items()
            if ".default" in key
        }
        assert "base_model.model.lm_head.weight" in expected
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@slow
def test_fsdp1_saves_an_adapter_with_modules_to_save(llama, tmp_path):
    run_on_gpus(2, be_script, with_whole_head, True, tmp_path, llama, backend="nccl", timeout=90)


def with_buffer(folder, dtype):
    model = causal_lm(folder, dtype)
    model.model.layers[0].register_buffer("scale", torch.linspace(0, 1, 7))
    return model


@slow
@pytest.mark.parametrize(
    ("engine", "fsdp"),
    [
        ("fsdp1", {"use_orig_params": False}),
        ("fsdp1", {"activation_checkpointing": True}),
        ("fsdp1", {"reshard_after_forward": "shard_grad_op"}),
        ("fsdp2", {"activation_checkpointing": True}),
        ("fsdp2", {"cpu_offload": True}),
        ("zero3", None),
    ],
)
def test_so_it_does_with_buffers_and_other_settings(engine, fsdp, tied_llama, tmp_path):
    options = {"fsdp": fsdp, "load": with_buffer, "bf16": True, "backend": "cpu:gloo,cuda:nccl"}
    sizes = compare(with_trainer, tmp_path, tied_llama, engine, **options)
    assert len(sizes) == (2 if engine == "zero3" else 4)


@pytest.fixture
def mixtral(llama, tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=WORDS, num_hidden_layers=1, num_local_experts=4, num_key_value_heads=4, **SIZES
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "mixtral")
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path / "mixtral")
    return tmp_path / "mixtral"


def with_eager_experts(folder, dtype):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=dtype, experts_implementation="eager")


@slow
@pytest.mark.parametrize("engine", ENGINES)
def test_fused_experts_are_split_again_as_they_stream(engine, mixtral, tmp_path):
    sizes = compare(with_trainer, tmp_path, mixtral, engine, load=with_eager_experts)
    assert 0 < sizes[-1] <= size_of(mixtral)


@slow
@pytest.mark.parametrize("engine", ENGINES)
def test_save_model_writes_the_model_where_stock_writes_none(engine, llama, tmp_path):
    (tmp_path / "full").mkdir()
    run_twice(with_trainer, tmp_path / "full", llama, engine)
    run_twice(with_trainer, tmp_path, llama, engine, flag=False, fsdp=SHARDED)
    assert not (tmp_path / "plain/final/model.safetensors").exists()
    expected = tmp_path / "full/plain/final"
    more = {f"final/{name}" for name in saved.names_in(expected)}
    assert_same_files(tmp_path / "ours", tmp_path / "plain", more)
    ours = tmp_path / "ours/final/model.safetensors"
    assert ours.read_bytes() == (expected / "model.safetensors").read_bytes()


def from_its_config(folder, dtype):
    """Under ZeRO-3 with AutoTP, `from_pretrained` fails and `from_config` draws on the GPU."""
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0])(config).to(dtype)


def split_by_deepspeed(watch, output, folder, settings):
    quick_deepspeed()
    forget_groups()
    config = {"train_micro_batch_size_per_gpu": "auto", **copy.deepcopy(settings)}
    with_trainer(watch, output, folder, "", deepspeed=config, load=from_its_config)


@slow
@pytest.mark.parametrize(
    ("layout", "stage", "flag"),
    [("autotp", 2, True), ("autotp", 3, True), ("autoep", 0, False), ("autoep", 3, False)],
)
def test_deepspeeds_own_layouts_are_saved_by_the_stock_code(
    layout, stage, flag, llama, mixtral, tmp_path
):
    zero = {"stage": stage, saved.GATHER_FLAG: flag, "reduce_bucket_size": 100_000}
    settings = LAYOUTS[layout].settings | {"zero_optimization": zero}
    folder = llama if layout == "autotp" else mixtral
    assert not compare(split_by_deepspeed, tmp_path, folder, settings)


def without_gather_flag(watch, output, folder):
    accelerator, model = saved.prepared(watch, folder, "zero3", flag=False)
    if rank() == 0:
        with mock.patch.object(saving, "MEETING_SECONDS", 0.1):
            with pytest.raises(ValueError, match="Cannot get 16bit"):
                accelerator.save_model(model, output)
    dist.barrier()
    accelerator.save_model(model, output, max_shard_size="100KB")


@slow
def test_so_does_the_accelerator(llama, tmp_path):
    run_twice(with_accelerate, tmp_path, llama, "zero3")
    run_on_gpus(2, be_script, without_gather_flag, True, tmp_path / "new", llama, backend="nccl")
    assert_same_files(tmp_path / "new", tmp_path / "plain/model")


def saving_alone_first(watch, output, folder):
    trainer = trainer_for(watch, folder, output, "fsdp2", fsdp=SHARDED, save_strategy="no")
    trainer.train()
    if rank() == 0:
        with mock.patch.object(saving, "MEETING_SECONDS", 0.1):
            trainer.save_model(output / "final")
        assert not (output / "final").exists()
    dist.barrier()
    trainer.save_model(output / "final")


def test_a_save_that_one_rank_may_make_alone_does_not_hang(llama, tmp_path):
    sizes, warnings = run_twice(saving_alone_first, tmp_path, llama)
    assert len([each for each in warnings if "not every rank" in each]) == len(sizes) == 1
    assert load_file(tmp_path / "ours/final/model.safetensors").keys() == (
        load_file(f"{llama}/model.safetensors").keys()
    )


class Halving(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {key: value / 2 for key, value in (state_dict or {}).items()})


@slow
def test_a_subclass_gets_the_gathered_state_dict(llama, tmp_path):
    assert len(compare(with_trainer, tmp_path, llama, "fsdp2", kind=Halving)) == 2


def with_hook(folder, dtype):
    def double(module, state, prefix, metadata):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2

    model = causal_lm(folder, dtype)
    model.model.norm.register_state_dict_post_hook(double)
    return model


@slow
@pytest.mark.parametrize(("engine", "streamed"), [("fsdp2", 4), ("fsdp1", 1)])
def test_state_dict_hooks_are_honoured(engine, streamed, llama, tmp_path):
    assert len(compare(with_trainer, tmp_path, llama, engine, load=with_hook)) == streamed


@slow
@pytest.mark.parametrize("engine", ["fsdp2", "fsdp1"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.NAdam])
def test_other_optimizers_write_the_same_state(engine, optimizer, llama, tmp_path):
    assert len(compare(with_accelerate, tmp_path, llama, engine, optimizer=optimizer)) >= 3


def keeping_and_failing(watch, output, folder):
    trainer = trainer_for(watch, folder, output, "fsdp2", save_strategy="no")
    trainer.train()
    model, kept = trainer.model, []
    expected = model.model.norm.weight.full_tensor().cpu()

    def keep(directory, state_dict, **kwargs):
        kept.append(state_dict["model.norm.weight"])
        kept.append(state_dict["model.norm.weight"].sum().item())

    with mock.patch.object(model, "save_pretrained", keep):
        trainer.save_model(output)
    assert rank() != 0 or (torch.equal(kept[0], expected) and kept[1] == expected.sum().item())

    trainer.save_model(output)
    dist.barrier()
    before = {path: path.read_bytes() for path in output.iterdir()}
    for failing in (0, 1):
        error = OSError("no luck") if rank() == failing else None
        with mock.patch.object(serving.LocalTensor, "read", side_effect=error):
            with pytest.raises((OSError, RuntimeError), match="no luck"):
                trainer.save_model(output)
        dist.barrier()
        assert {path: path.read_bytes() for path in output.iterdir()} == before
        dist.barrier()
    with mock.patch.object(model, "save_pretrained", side_effect=OSError("no luck")):
        with pytest.raises((OSError, RuntimeError), match="no luck"):
            trainer.save_model(output)
    trainer.save_model(output)


def test_own_code_sees_right_values_and_a_failure_reaches_every_rank(llama, tmp_path):
    run_on_gpus(
        2, be_script, keeping_and_failing, True, tmp_path, llama, backend="nccl", timeout=90
    )
    assert "lm_head.weight" in load_file(tmp_path / "model.safetensors")


def going_on(watch, output, folder, engine, resume):
    trainer = trainer_for(watch, folder, output, engine, max_steps=3)
    trainer.train(resume)
    watch.done(trainer.model)


@slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_resumes_without_the_line(engine, llama, tmp_path):
    def run(enabled, resume):
        arguments = going_on, enabled, tmp_path, llama, engine, resume
        return [each.watch.weights for each in run_on_gpus(2, be_script, *arguments)]

    unbroken = run(True, None)
    torch.testing.assert_close(run(False, f"{tmp_path}/checkpoint-2"), unbroken, rtol=0, atol=0)


def test_a_release_that_lacks_a_saving_function_leaves_the_line_on(llama, monkeypatch):
    monkeypatch.delattr(transformers.trainer_utils, "sort_checkpoints")
    monkeypatch.delattr(Trainer, "_save_checkpoint")
    with paraminit.enable():
        assert paraminit.is_lazy(causal_lm(llama, torch.float32))


def merged(folder):
    torch.manual_seed(0)
    return with_adapter(folder, torch.float32).merge_and_unload()


@pytest.mark.parametrize("load", [merged, lambda folder: causal_lm(folder, torch.bfloat16)])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_lazy_model_is_streamed_and_stays_lazy(load, tied_llama, tmp_path):
    load(tied_llama).save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    with paraminit.enable():
        (model := load(tied_llama)).save_pretrained(tmp_path / "ours", max_shard_size="100KB")
        assert all(map(paraminit.is_lazy, model.parameters()))
    assert_same_files(tmp_path / "ours", tmp_path / "plain")


@pytest.mark.parametrize("size", ["100KB", "1GB"])
def test_a_lazy_model_may_be_saved_over_its_own_files(size, mixtral, tmp_path):
    plain = causal_lm(mixtral, torch.float32)
    plain.save_pretrained(tmp_path / "ours", max_shard_size="100KB")
    plain.save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    plain.save_pretrained(tmp_path / "plain", max_shard_size=size)
    with paraminit.enable():
        model = causal_lm(tmp_path / "ours", torch.float32)
        model.save_pretrained(tmp_path / "ours", max_shard_size=size)
        assert all(map(paraminit.is_lazy, model.parameters()))
        paraminit.materialize(model)
    assert_same_files(tmp_path / "ours", tmp_path / "plain")
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def save_often(folder, output):
    with paraminit.enable():
        model = causal_lm(folder, torch.float32)
        for _ in range(5):
            model.save_pretrained(output)


def test_processes_without_a_group_may_all_save_to_one_folder(llama, tmp_path):
    run_ranks(3, save_often, llama, tmp_path / "ours", backend=None)
    causal_lm(llama, torch.float32).save_pretrained(tmp_path / "plain")
    assert_same_files(tmp_path / "ours", tmp_path / "plain")


def test_a_lazy_diffusers_model_is_streamed(tmp_path):
    kind = pytest.importorskip("diffusers").AutoencoderKL
    kind(block_out_channels=(8,), norm_num_groups=4).save_pretrained(tmp_path / "first")
    kind.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "plain")
    with paraminit.enable():
        (model := kind.from_pretrained(tmp_path / "first")).save_pretrained(tmp_path / "ours")
        assert all(map(paraminit.is_lazy, model.parameters()))
    assert_same_files(tmp_path / "ours", tmp_path / "plain")
