"""Under `enable()`, make a lazy model behave like one that `zero.Init` has partitioned.

With a ZeRO-3 config, transformers builds its models under `zero.Init`. There each parameter is an
empty tensor of shape `(0,)`, and its values are in flat partitions, one per rank. A script can
observe that, and must get the same result with paraminit.

Terms:

- A model is *adopted* if it is lazy where `zero.Init` would have partitioned it.
- A parameter is *released* if it has a partition and is not gathered.
- A lazy tensor is *watched* if it would have another shape under `zero.Init`.
- A script *needs whole* tensors once it has done something that fails under `zero.Init`.
- A model's *trial* (`Trial`) records whether the script needs whole tensors. To *fail* the trial
  is to record that it does.
- A *guard* is the forward pre-hook that calls paraminit before a module runs without values.
- *Plainly* means without paraminit, and so under `zero.Init`.

Read `emulation.py` first, and then `empty_calls.py` and `script_state.py`.
"""
