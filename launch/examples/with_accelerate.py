"""An Accelerate loop, under DeepSpeed or, without --deepspeed, under DDP.

    torchrun --standalone --nproc-per-node 2 launch/examples/with_accelerate.py \
        --deepspeed launch/zero/stage3.json
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

import paraminit

parser = argparse.ArgumentParser()
parser.add_argument("--deepspeed", help="a DeepSpeed config")
parser.add_argument("--weights", help="a folder or Hub id; by default a new, small Llama")
options = parser.parse_args()

on_cpu = not torch.accelerator.is_available()
if options.deepspeed:
    # Without a GPU or a named backend, Accelerate takes each rank for the only one.
    backend = [InitProcessGroupKwargs(backend="gloo")] if on_cpu else []
    plugin = DeepSpeedPlugin(options.deepspeed)
    accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=backend)
else:
    accelerator = Accelerator(cpu=on_cpu)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2)

torch.manual_seed(42)
with paraminit.InitContext(accelerator.device, lazy=True):
    if options.weights:
        model = AutoModelForCausalLM.from_pretrained(options.weights, dtype=torch.float32).train()
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
if options.deepspeed:
    # The Accelerator has written its mixed precision into this config.
    paraminit.materialize(model, deepspeed=accelerator.deepspeed_plugin.deepspeed_config)
else:
    paraminit.materialize(model, group=dist.group.WORLD)
if not paraminit.is_lazy(model):  # under AutoTP or AutoEP it is, until the engine starts
    print(f"fingerprint {paraminit.fingerprint(model)}")

text = torch.tensor(list(topics["execmodel"].encode()))
loader = DataLoader(text.unfold(0, 32, 32)[: 20 * accelerator.num_processes], batch_size=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

losses = []
for tokens in loader:
    loss = model(input_ids=tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.reduce(loss.detach(), "mean").item())
    accelerator.print(f"loss {losses[-1]:.5f}")
accelerator.end_training()
