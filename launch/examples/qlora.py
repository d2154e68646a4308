"""QLoRA under FSDP2, or with --deepspeed under ZeRO-3. Each rank quantizes only its own shard.

    torchrun --standalone --nproc-per-node 2 launch/examples/qlora.py meta-llama/Llama-3.1-70B

It needs GPUs, bitsandbytes and PEFT. Only the line `paraminit.enable()` is ours.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

import paraminit

paraminit.enable()

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a folder or Hub id")
parser.add_argument("--deepspeed", help="a ZeRO-3 config with bf16")
parser.add_argument("--output", default="runs/qlora")
options = parser.parse_args()

fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}
arguments = TrainingArguments(
    options.output,
    **({"deepspeed": options.deepspeed} if options.deepspeed else fsdp),
    bf16=True,
    max_steps=5,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
set_seed(arguments.seed)

# Engines shard only floating parameters, so the packed codes are stored in the model's dtype.
four_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
    bnb_4bit_quant_storage=torch.bfloat16,
)
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.bfloat16, quantization_config=four_bits
)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

text = torch.tensor(AutoTokenizer.from_pretrained(options.model)(topics["execmodel"]).input_ids)
dataset = [{"input_ids": row, "labels": row} for row in text.unfold(0, 32, 32)]
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.train()
trainer.save_model()
