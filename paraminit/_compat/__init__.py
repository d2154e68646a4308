"""Every use of the private parts of other libraries. tests/compat notices when one moves.

- `torch_*.py` and `old_fsdp2.py` cover torch, `zero*.py` and `autotp_rules.py` DeepSpeed,
  `hf*.py` and `accelerator_state.py` Hugging Face's libraries, and `bnb.py` bitsandbytes.
- `targets.py` and `saving_targets.py` list the functions that `enable()` wraps, each as a
  `PatchPoint`.
- `file_writers.py` and `pickled_ranks.py` cover details of checkpoint files.
- `frames.py` has all code that inspects the call stack.

The files are mostly independent helpers. Read `frames.py` first, since it is the most fragile.
"""
