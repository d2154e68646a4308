"""What scripts do between loading and training, on two GPUs, with and without the line."""

import gc
import io
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
)

import paraminit
from paraminit.integrations.trainers.wrappers import EnableState
from paraminit.tape.tensor import early_fills
from tests.gpu import own_gpu, run_on_gpus
from tests.integrations.trainers.common import (
    TOKENS,
    assert_each_rank_paid_for_its_part,
    be_script,
    rank,
    size_of,
    with_and_without,
)
from tests.integrations.trainers.scripts import (
    ROWS,
    accelerate_loop,
    arguments_for,
    causal_lm,
    train,
    with_trainer,
)

slow = pytest.mark.slow


def new_head_with_a_seed_for_each_rank(folder, dtype):
    torch.manual_seed(rank())
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, pad_token_id=0)
    model.model.norm = nn.LayerNorm(64)  # has its values at once
    nn.init.normal_(model.model.norm.weight)
    return model


def from_config(folder, dtype):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)


def resized_with_dora(folder, dtype):
    model = causal_lm(folder, dtype)
    model.resize_token_embeddings(140, mean_resizing=False)
    return get_peft_model(model, LoraConfig(r=4, use_dora=True, init_lora_weights="gaussian"))


def with_lora(folder, dtype):
    return get_peft_model(causal_lm(folder, dtype), LoraConfig(r=4))


def tried_on_rank_0(folder, dtype):
    early_fills.LARGE = 1000
    model = causal_lm(folder, dtype)
    if rank() == 0:
        model.generate(TOKENS[:1], max_new_tokens=2, do_sample=False)
    return model


def changed_on_rank_0(folder, dtype):
    model = causal_lm(folder, dtype)
    if rank() == 0:
        model.model.norm.weight.data.fill_(0.5)
    return model


def in_a_lazy_block(folder, dtype):
    if not EnableState.is_enabled:  # the oracle
        return from_config(folder, dtype)
    with paraminit.InitContext(lazy=True):
        return from_config(folder, dtype)


@pytest.mark.parametrize(
    ("load", "engine"),
    [
        (new_head_with_a_seed_for_each_rank, "fsdp2"),
        (new_head_with_a_seed_for_each_rank, "fsdp2-efficient"),
        pytest.param(new_head_with_a_seed_for_each_rank, "fsdp1", marks=slow),
        pytest.param(new_head_with_a_seed_for_each_rank, "fsdp1-efficient", marks=slow),
        pytest.param(new_head_with_a_seed_for_each_rank, "ddp", marks=slow),
        pytest.param(new_head_with_a_seed_for_each_rank, "zero2", marks=slow),
        pytest.param(from_config, "fsdp2-efficient", marks=slow),
        (in_a_lazy_block, "fsdp2-efficient"),
        pytest.param(in_a_lazy_block, "fsdp1", marks=slow),
        pytest.param(resized_with_dora, "fsdp2", marks=slow),
        pytest.param(resized_with_dora, "fsdp1-efficient", marks=slow),
        (changed_on_rank_0, "fsdp2-efficient"),
        pytest.param(changed_on_rank_0, "fsdp1-efficient", marks=slow),
        pytest.param(changed_on_rank_0, "ddp", marks=slow),
    ],
)
def test_the_result_is_the_scripts_own(load, engine, tied_llama):
    first, _ = with_and_without(accelerate_loop, tied_llama, None, engine, load=load)
    (line,) = first.lines
    assert line.startswith("Filled")


@pytest.mark.parametrize(
    "engine",
    ["fsdp2-efficient", *(pytest.param(name, marks=slow) for name in ("fsdp2", "fsdp1", "ddp"))],
)
def test_a_model_that_one_rank_has_run_trains_and_warns_with_the_line(engine, llama):
    first, second = with_and_without(accelerate_loop, llama, None, engine, load=tried_on_rank_0)
    site = f"{__file__}:{tried_on_rank_0.__code__.co_firstlineno + 4}"
    warned = [site in text for text in first.warnings if "whole" in text]
    assert warned == ([] if engine == "ddp" else [True])  # DDP needs it whole anyway
    assert second.read <= size_of(llama) * (1 if engine == "ddp" else 0.55)


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "fsdp2-efficient", "mixed": "bf16", "activation_checkpointing": True},
        pytest.param({"engine": "fsdp2", "cpu_offload": True}, marks=slow),
        pytest.param(
            {"engine": "fsdp2", "ignored_modules": "model.layers.0.mlp.up_proj"}, marks=slow
        ),
        pytest.param(
            {"engine": "fsdp1", "mixed": "bf16", "activation_checkpointing": True}, marks=slow
        ),
        pytest.param({"engine": "fsdp1", "cpu_offload": True}, marks=slow),
    ],
    ids=lambda options: "-".join([options["engine"], *list(options)[1:]]),
)
def test_the_trainers_own_settings_hold(options, tied_llama):
    outcomes = with_and_without(accelerate_loop, tied_llama, None, dtype=torch.bfloat16, **options)
    parts = 1.8 if "ignored_modules" in options else 2
    peak = options["engine"] != "fsdp1"
    assert_each_rank_paid_for_its_part(outcomes, size_of(tied_llama), parts=parts, peak=peak)


@slow
def test_zero3_keeps_an_adapter_in_float32_as_zero_init_does(llama):
    with_and_without(accelerate_loop, llama, None, "zero3", torch.bfloat16, load=with_lora)


def loaded_before_its_arguments(watch, folder, output, engine):
    model = causal_lm(folder, torch.float32)
    arguments = arguments_for(watch, output, engine, torch.bfloat16)
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    if engine != "zero3":  # DeepSpeed cannot train after it has evaluated
        watch.losses.append(trainer.evaluate()["eval_loss"])
    train(watch, trainer)


@slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "ddp"])
def test_a_model_may_be_loaded_first_and_evaluated_first(engine, llama, tmp_path):
    outcomes = with_and_without(loaded_before_its_arguments, llama, tmp_path, engine)
    assert outcomes[0].read <= size_of(llama) * (1 if engine == "ddp" else 0.55)


def loop_that_selects_no_gpu(watch, folder):
    dist.init_process_group("nccl")
    torch.cuda.init()
    model = causal_lm(folder, torch.float32).to(rank())
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank()])
    watch.losses.append(model(TOKENS.to(rank()), labels=TOKENS.to(rank())).loss.item())
    watch.done(model)


def test_a_loop_may_call_ddp_itself_without_selecting_a_gpu(llama):
    first, _ = with_and_without(loop_that_selects_no_gpu, llama)
    assert len(first.lines) == 1


def filled_early(folder, use, shard):
    """The GPU's bytes once the model is sharded, and their peak."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()  # FSDP1 never frees a shard
    use(model := causal_lm(folder, torch.float32))
    assert all(parameter.is_cpu for parameter in model.parameters())
    model = shard(model)
    gc.collect()
    return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before


def fully_sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def flattened(model):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=rank())


def early_uses(folder):
    uses = [
        lambda model: torch.save(model.state_dict(), io.BytesIO()),
        lambda model: [parameter.detach().numpy() for parameter in model.parameters()],
        pickle.dumps,  # as datasets does to hash a function that mentions the model
    ]
    for use, shard in itertools.product(uses, (fully_sharded, flattened)):
        plain = filled_early(folder, use, shard)
        with paraminit.enable():
            ours = filled_early(folder, use, shard)
        assert ours[0] <= plain[0] and ours[1] <= plain[1], (ours, plain)


def test_a_model_that_is_filled_early_leaves_no_copy_on_the_gpu(llama):
    run_on_gpus(2, early_uses, llama, backend="nccl")


def with_a_device_map(folder):
    def loaded(device_map):
        torch.manual_seed(rank())
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model = AutoModelForSequenceClassification.from_pretrained(folder, device_map=device_map)
        assert model.device == own_gpu()
        fingerprint = paraminit.fingerprint(fully_sharded(model))
        return fingerprint, torch.rand(1, device=own_gpu()).item(), torch.rand(1).item()

    for device_map in ({"": rank()}, rank(), "cuda", own_gpu()):
        plain = loaded(device_map)
        with paraminit.enable():
            assert loaded(device_map) == plain
        assert torch.cuda.max_memory_allocated() < 0.7 * size_of(folder)


def test_a_device_map_of_one_gpu_puts_only_the_shard_there(llama):
    run_on_gpus(2, with_a_device_map, llama, backend="nccl")


class TopOnly(Trainer):
    """It trains a part of the model and does not freeze the rest, which ZeRO-3 then never saves."""

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.model.model.layers[-1].parameters(), lr=1e-2)
        return self.optimizer


def top_only(watch, folder, output, resume):
    arguments = arguments_for(watch, output, "zero3", torch.bfloat16)
    trainer = TopOnly(causal_lm(folder, torch.bfloat16), arguments, train_dataset=ROWS)
    train(watch, trainer, resume)


def test_a_resume_keeps_the_base_weights_that_the_checkpoint_lacks(llama, tmp_path):
    run_on_gpus(2, be_script, top_only, False, llama, tmp_path, resume=False)
    first, _ = with_and_without(top_only, llama, tmp_path, resume=True)
    assert first.watch.weights["model.embed_tokens.weight"].any()


@pytest.mark.slow
def test_a_resume_follows_accelerates_upcast_of_fsdp1s_flat_parameters(llama, tmp_path):
    job = be_script, with_trainer, True, llama, tmp_path, "fsdp1", torch.bfloat16
    first, resumed = (run_on_gpus(2, *job, resume, bf16=True)[0] for resume in (False, True))
    assert resumed.watch.losses == first.watch.losses
    torch.testing.assert_close(resumed.watch.weights, first.watch.weights, rtol=0, atol=0)
