"""The transformers Trainer, under DeepSpeed or, without --deepspeed, under DDP.

    torchrun --standalone --nproc-per-node 2 launch/examples/with_trainer.py \
        --deepspeed launch/zero/stage3.json
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from accelerate import PartialState
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import paraminit

parser = argparse.ArgumentParser()
parser.add_argument("--deepspeed", help="a DeepSpeed config")
parser.add_argument("--weights", help="a folder or Hub id; by default a new, small Llama")
parser.add_argument("--output", default="runs/trainer")
options = parser.parse_args()

# Without a GPU or a named backend, Accelerate takes each DeepSpeed rank for the only one.
on_cpu = not torch.accelerator.is_available()
if deepspeed_on_cpu := on_cpu and bool(options.deepspeed):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")

# These come first, as the Trainer asks. They also settle the config's "auto" precision.
arguments = TrainingArguments(
    options.output,
    deepspeed=options.deepspeed,
    max_steps=5,
    learning_rate=1e-2,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_strategy="no",
    use_cpu=on_cpu and not options.deepspeed,
    accelerator_config={"use_configured_state": deepspeed_on_cpu},
)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2)

# Outside the block, a ZeRO-3 config would make transformers enter deepspeed.zero.Init.
torch.manual_seed(arguments.seed)
with paraminit.InitContext(arguments.device, lazy=True):
    if options.weights:
        model = AutoModelForCausalLM.from_pretrained(options.weights, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
if options.deepspeed:
    paraminit.materialize(model, deepspeed=arguments.hf_deepspeed_config.config)
else:
    paraminit.materialize(model, group=dist.group.WORLD)
if not paraminit.is_lazy(model):  # under AutoTP or AutoEP it is, until the engine starts
    print(f"fingerprint {paraminit.fingerprint(model)}")

text = torch.tensor(list(topics["execmodel"].encode()))
dataset = [{"input_ids": row, "labels": row} for row in text.unfold(0, 32, 32)]
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.train()
trainer.save_model()
