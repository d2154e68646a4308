version: 1
blocks: layers
norms:
  low_precision: true
  fast: true
storage:
  dtype: fp8
  compute_dtype: float32
  skip:
  - norm
  - head
checkpointing:
  target: first-1
  mode: selective
compile:
  backend: eager
  dynamic: false
sharding:
  engine: fsdp2
  param_dtype: bf16
  reshard_after_forward: false
materialize:
  weights: org/base
  rename:
    old.: new.
  on_mismatch: init
