"""Restore an optimizer's state from any checkpoint into any layout.

An Adam moment is one more tensor with the same regions as its parameter. So each format is read
into a `SavedOptimizer` (`saved.py`), which has sources by parameter name, and the *live* optimizer,
the one in this job, is described by slots (`slots.py`). `restore.py` reads regions from the first
into the second: start there. `saving/optimizer.py` writes the slots out.

A *slot* is one tensor that the optimizer steps, and its *members* are the parameters that have
elements in it. A *moment* has one value for each element of a parameter, and a *counter*, such as
`step`, has one value for all. State is *element-wise* if it has only those two kinds. A *master* is
the full-precision copy of a weight that the optimizer steps. A *layout* is an engine with a number
of ranks, such as "ZeRO-3 on 2 ranks". The *unmodified* model has the names and shapes that it had
before an engine changed them.
"""
