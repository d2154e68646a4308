"""The placeholder tensor, and the storage that its views share.

A `Placeholder` is a strided view of a `Cell`, as a real tensor is a view of a storage. The cell
points at the graph node for its current contents. Read cell.py first, and then placeholder.py.
"""
