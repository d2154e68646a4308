# Train from the constructor's values, with FSDP2 and bfloat16 compute:
#   launch/one_node.sh --config launch/configs/pretrain.yaml --model 1b
version: 1

norms:
  fast: true

checkpointing:
  target: every-2
  mode: selective

compile:
  backend: inductor

sharding:
  engine: fsdp2
  param_dtype: bf16
  reduce_dtype: fp32
