"""The start of a job under AutoTP and AutoEP, on DeepSpeed's CUDA path."""

import gc

import pytest
import torch
import transformers

import paraminit
from paraminit.tape.replay.upload import PACKED_SHARE
from tests.engines.deepspeed_layouts import LAYOUTS, VOCABULARY
from tests.engines.deepspeed_starts import (
    WAYS,
    assert_only_the_share,
    assert_same,
    built_by,
    counting_fills,
    held_by,
    outcome_of,
)
from tests.gpu import own_gpu, run_on_gpus
from tests.gpu.common import devices_of
from tests.zero import quick_deepspeed

pytest.importorskip("deepspeed")
slow = pytest.mark.slow


def start(layout, stage, model, before):
    """The engine, and its peaks of memory by the time it makes its optimizer and at the end."""
    peaks = []

    def optimizer(*args, **kwargs):
        peaks.append(torch.cuda.max_memory_allocated() - before)
        return torch.optim.AdamW(*args, **kwargs)

    engine = layout.start(stage, "bf16", model=model, optimizer=optimizer)
    return engine, peaks[0], torch.cuda.max_memory_allocated() - before


def memory_now():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.cuda(ranks=2, backend="nccl")
@pytest.mark.parametrize(
    ("name", "stage", "ways"),
    [
        ("autoep", 2, ["prepare"]),
        pytest.param("autotp", 1, WAYS, marks=slow),
        pytest.param("autoep", 3, WAYS, marks=slow),
    ],
)
def test_a_rank_takes_no_more_of_its_gpu_than_in_the_stock_job(name, stage, ways):
    layout, before = LAYOUTS[name], memory_now()
    stock, stock_model_peak, stock_peak = start(layout, stage, layout.plain(), before)
    expected = outcome_of(stock)
    engines = [stock]  # so that none of their memory is freed during a later start
    for way in ways:
        before, config = memory_now(), layout.config(stage, "bf16")
        with counting_fills() as counts, built_by(way, layout.plain, config) as model:
            engine, model_peak, peak = start(layout, stage, model, before)
        engines.append(engine)
        # Small tensors reach the GPU through a temporary, which is gone before the optimizer.
        assert model_peak <= stock_model_peak * (1 + 1 / PACKED_SHARE) and peak <= stock_peak, way
        assert devices_of([*model.parameters(), *model.buffers()]) == {own_gpu()}
        assert_same(outcome_of(engine), expected)
        assert_only_the_share(counts, expected)


def train_with_trainer(folder, stage, way):
    """Returns the losses, this rank's tensors, and how many elements paraminit has filled."""
    quick_deepspeed()
    if way == "enable":
        paraminit.enable()
    config = LAYOUTS["autotp"].config(stage) | {"train_micro_batch_size_per_gpu": "auto"}
    arguments = transformers.TrainingArguments(
        folder / way,
        deepspeed=config | {"gradient_clipping": "auto"},
        max_steps=2,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
    )
    rows = torch.randint(VOCABULARY, (8, 8), generator=torch.Generator().manual_seed(0))
    load = transformers.AutoModelForCausalLM.from_pretrained
    if way == "block":
        load = paraminit.InitContext(deepspeed=arguments.hf_deepspeed_config.config)(load)
    with counting_fills() as counts:
        model = load(folder / "model")
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        (trainer := transformers.Trainer(model, arguments, train_dataset=dataset)).train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, held_by(model), sum(counts)


@slow
def test_trainer_under_autotp_fills_a_ranks_slices_and_trains_as_stock(tmp_path):
    LAYOUTS["autotp"].plain().save_pretrained(tmp_path / "model")
    expected = run_on_gpus(2, train_with_trainer, tmp_path, 2, "stock")
    for way in ("enable", "block"):
        found = run_on_gpus(2, train_with_trainer, tmp_path, 2, way)
        for (losses, held, filled), (*stock, _) in zip(found, expected, strict=True):
            torch.testing.assert_close([losses, held], stock, rtol=0, atol=0)
            assert 0 < filled <= 1.05 * sum(tensor.numel() for tensor in held.values())
