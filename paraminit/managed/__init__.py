"""The state that `InitContext` leaves on a model, and queries about it.

A module or parameter is "managed" if it was built in an `InitContext` block. Each managed module
has a `Record` (record.py, the file to read first). While the module is lazy, it also has a "guard",
a hook that stops forward from running (laziness.py), and `Notes` for loading (notes.py). A "target"
is a tensor that `materialize` has to fill or move (targets.py).
"""
