"""An optimizer's state, from any checkpoint and into any layout.

An Adam moment is one more tensor with its parameter's regions. So each format is read into a
`SavedOptimizer`, which has sources by parameter name, and each live optimizer is described by
`Slot`s, which say what regions this rank holds. `restore.py` moves regions from one to the other,
and `saving/optimizer.py` writes the slots out.
"""
