# Train a mixture of experts, with each rank of a pair holding half of them:
#   launch/one_node.sh --config launch/configs/experts.yaml --model moe-1b
version: 1

checkpointing:
  target: all

sharding:
  expert_parallel: 2 # Up to the number of experts. Tokens travel, and the experts stay.
  param_dtype: bf16
  reduce_dtype: fp32
