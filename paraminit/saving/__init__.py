"""`save`: write the shards that the ranks hold straight into a Hub-style folder.

Read `writer.py` first, which runs these steps. `stand_in.py` makes a *stand-in*: an unsharded copy
of the model whose tensors are placeholders. `contents.py` asks the model's library what it would
save of that copy. `shares.py` finds this rank's *shares*: the parts of the saved tensors that it
can supply. `agreement.py` checks that the shares of all ranks form one model. `streaming.py` sends
them to each file's *writer*, the one rank that writes that file, and `transaction.py` moves the
finished files into the folder.

A *stem* is the path of a weights file without its shard number and suffix, such as "model". A
tensor's *form* is its shape and dtype, and a *listing* has the form of every saved tensor. A
*piece* is the elements of a saved tensor that are copied from one model tensor. Most saved tensors
are one piece.

`serving.py`, `state_dicts.py`, `fsdp1_optimizer.py`, `one_writer.py` and `attendance.py` serve a
second purpose: `integrations/trainers/` uses them to let a library's own save run without gathering
the whole model.
"""
