"""A training step on fake tensors, which have shapes and no memory.

The planner and the checkpointing budget both read a step's memory from it.
"""
