"""QLoRA scripts as users write them, and what they must give with and without the line."""

import os

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, set_seed

from tests.gpu import SIMULATED, run_on_gpus
from tests.integrations.trainers.common import SLACK, be_script
from tests.integrations.trainers.scripts import ROWS, arguments_for, train

# No weight has a whole number of blocks in each of 2 or 3 shards, and the MLP's last is cut short.
SIZES = {"hidden_size": 72, "intermediate_size": 102, "num_attention_heads": 4}


def four_bits(kind="nf4", double=True, storage=torch.bfloat16):
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=storage,
    )


def load(folder, options):
    """`options` are those of `four_bits`, or None for a checkpoint that is in 4 bits already."""
    if SIMULATED:
        torch._dynamo.config.disable = True  # or bitsandbytes compiles its kernels, for minutes
    given = {} if options is None else {"quantization_config": four_bits(**options)}
    dtype = (options or {}).get("storage", torch.bfloat16)
    dtype = dtype if dtype.is_floating_point else torch.bfloat16
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **given)


def adapters():
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def with_trainer(watch, folder, output, engine, options, resume=False):
    arguments = arguments_for(watch, output, engine, torch.bfloat16, bf16=True)
    set_seed(0)
    model = load(folder, options)
    if not engine.startswith("fsdp1"):  # which takes one dtype in a unit
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    trainer = Trainer(get_peft_model(model, adapters()), arguments, train_dataset=ROWS)
    finish(watch, trainer, resume)


def with_sft_trainer(watch, folder, output, engine, options, resume=False):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = arguments_for(watch, output, engine, torch.bfloat16, SFTConfig, bf16=True)
    set_seed(0)
    rows = Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in ROWS])
    trainer = SFTTrainer(
        load(folder, options), arguments, train_dataset=rows, peft_config=adapters()
    )
    finish(watch, trainer, resume)


def finish(watch, trainer, resume):
    train(watch, trainer, resume)
    trainer.save_model(os.path.join(trainer.args.output_dir, "adapter"))
    watch.weights |= scales_of(trainer.model)


def scales_of(model):
    states = {name: vars(module).get("quant_state") for name, module in model.named_modules()}
    return {
        f"{name}.{key}": value.cpu()
        for name, state in states.items()
        for key, value in (state.as_dict(packed=True) if state else {}).items()
    }


def copy_tokenizer(source, folder):
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def as_bytes(tensors):
    """Codes that are stored as floats include NaNs."""
    return {
        name: tensor.contiguous().view(-1).view(torch.uint8) for name, tensor in tensors.items()
    }


def with_and_without(script, ranks, folder, output, engine, options):
    """Returns each rank's outcome with the line, once it has been found equal to that without."""
    plain, ours = (
        run_on_gpus(ranks, be_script, script, on, folder, output / str(on), engine, options)
        for on in (False, True)
    )
    for theirs, own in zip(plain, ours, strict=True):
        assert len(set(theirs.watch.losses)) > 1 and own.watch.losses == theirs.watch.losses
        assert any(name.endswith("absmax") for name in theirs.watch.weights)
        torch.testing.assert_close(as_bytes(own.watch.weights), as_bytes(theirs.watch.weights))
        peaks = own.watch.peak, theirs.watch.peak
        if engine.startswith(("fsdp", "zero3")):  # FSDP1 flattens a whole unit in both jobs
            assert peaks[0] < peaks[1] + SLACK * engine.startswith("fsdp1"), peaks
    files = (output / str(on) / "adapter" / "adapter_model.safetensors" for on in (False, True))
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)
    return ours
