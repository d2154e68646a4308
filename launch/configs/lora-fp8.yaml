# Train LoRA adapters over frozen weights that take one byte each:
#   launch/one_node.sh --config launch/configs/lora-fp8.yaml --weights openai-community/gpt2 --lora 16
version: 1

storage:
  dtype: fp8
  skip: [norm, lm_head] # A weight that is tied to the head stays with it.

checkpointing:
  target: all

sharding:
  engine: fsdp2
  param_dtype: bf16
  reduce_dtype: fp32
