import contextlib
import json

import pytest
import torch
from peft import get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import paraminit
from paraminit.cli.commands import main
from tests.gpu import SIMULATED, own_gpu, run_on_gpus, simulator
from tests.oracle import lazily
from tests.planner import measure
from tests.quantized import jobs
from tests.quantized.test_training import sharded

TOKENS = torch.zeros(32, 64, dtype=torch.long)
BATCH = {"input_ids": TOKENS, "labels": TOKENS, "use_cache": False}


def qlora(folder, double):
    model = jobs.load(folder, {"double": double})
    return get_peft_model(model, jobs.adapters(), autocast_adapter_dtype=False)


def allocated(folder):
    """By a stock job under FSDP2."""
    model = qlora(folder, double=False)
    sharded(model.get_base_model())
    trainer = measure.TorchTrainer(model.get_base_model(), None)
    batch = {k: v.to(own_gpu()) if torch.is_tensor(v) else v for k, v in BATCH.items()}
    trainer.step(batch)
    trainer.optimizer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with simulator.fused_attention() if SIMULATED else contextlib.nullcontext():
        trainer.step(batch)
    return trainer.held()["parameters"], torch.cuda.max_memory_allocated()


def test_a_plan_is_within_a_tenth_of_what_a_stock_job_allocates(llama):
    parameters, peak = run_on_gpus(2, allocated, llama, backend="nccl")[0]
    model = lazily(lambda: qlora(llama, double=False))
    sizes = paraminit.plan(model, world_size=2, example_inputs=BATCH, device="cuda").per_rank_bytes
    assert sizes["parameters"] == parameters
    assert sizes["peak"] == pytest.approx(peak, rel=0.1)
    assert paraminit.is_lazy(model)


@pytest.mark.parametrize("kind", ["nf4", "nf4-double"])
def test_the_flag_plans_the_codes_and_scales_that_bitsandbytes_makes(kind, llama, capsys):
    def planned(*flags):
        options = ["--world-size", "1", "--dtype", "bf16", "--optimizer", "sgd", "--json"]
        assert main(["plan", llama, "--lora", "4", *options, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    model, whole, quantized = qlora(llama, "double" in kind), planned(), planned("--quantize", kind)
    sizes, scales = quantized["per_rank_bytes"], jobs.scales_of(model)
    assert sizes["parameters"] == sum(parameter.nbytes for parameter in model.parameters())
    added = sizes["other"] - whole["per_rank_bytes"]["other"]
    assert added == sum(value.nbytes for name, value in scales.items() if name.endswith("absmax"))
    assert quantized["startup"]["rank_read_bytes"] == whole["startup"]["rank_read_bytes"]


def test_a_folder_in_4_bits_with_transposed_layers_needs_no_flag(tmp_path, capsys):
    GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)).save_pretrained(
        tmp_path
    )
    model = jobs.load(tmp_path, {})
    model.config.save_pretrained(tmp_path)
    model = get_peft_model(model, jobs.adapters(), autocast_adapter_dtype=False)
    flags = ["--world-size", "1", "--dtype", "bf16", "--lora", "4", "--seq", "8", "--json"]
    assert main(["plan", str(tmp_path), *flags]) == 0
    sizes = json.loads(capsys.readouterr().out)["per_rank_bytes"]
    assert sizes["parameters"] == sum(parameter.nbytes for parameter in model.parameters())


def test_weights_that_are_trained_cannot_be_quantized(llama, capsys):
    assert main(["plan", llama, "--world-size", "2", "--quantize", "nf4"]) == 2
    assert "as --lora does" in capsys.readouterr().err
