# A version 1 file. Later releases must load it as it is, so never edit it.
version: 1
blocks: [LlamaDecoderLayer]
norms:
  low_precision: true
  fast: true
storage:
  dtype: fp8_e5m2
  compute_dtype: bf16
  scaling: none
  skip: [norm, lm_head]
  skip_classes: [Embedding]
checkpointing:
  target:
    LlamaDecoderLayer: [1]
    attention: first-1
  mode: selective
compile:
  backend: inductor
  mode: max-autotune
  fullgraph: true
  dynamic: false
sharding:
  engine: fsdp2
  replicas: 2
  param_dtype: torch.bfloat16
  reduce_dtype: float32
  reshard_after_forward: false
materialize:
  weights: [org/base, org/adapter]
  rename:
    old.weight: new.weight
  on_mismatch: init
  strict: true
  device: cpu
