"""`enable()`: lazy models in a training script that was not written for them.

`enable()` wraps functions of torch, DeepSpeed and the training libraries. Loading calls such as
`from_pretrained` then return lazy models, and each rank fills its shards when an engine takes the
model. Other wrappers save without gathering, and resume from a checkpoint of any engine.

Terms:

- A *target* is a library function that is wrapped. `_compat/targets.py` and
  `_compat/saving_targets.py` list them.
- A *wrapper* is a function with `@around(target)`. It receives the *stock* (unwrapped) function.
- The *handover* is the moment at which an engine takes a lazy model.
- A tensor is *proved equal* if all ranks would compute the same values for it, so that it needs no
  broadcast. `fill/broadcast.py` finds that out.
- A model is *whole* on a rank that has all of its values, and not just shards.

Read `wrappers.py` and `switch.py` first, then `loaders.py` and `handover.py`. A file that is named
after a library has the wrappers for that library. `saving.py` and `unfinished.py` cover saves,
`resuming/` covers resumes, and `zero3/` imitates DeepSpeed's `zero.Init`.
"""
