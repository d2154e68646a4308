"""Simulate a training step on fake tensors, which have shapes and no memory.

The planner and the activation checkpointing budget both measure a step's memory this way. The step
runs on a *twin*: a copy of the model's modules with blank tensors, which may be changed freely.
Read fake.py first, then twin.py and meter.py. The other files copy nested state, or imitate the
allocations of GPU kernels, 4-bit layers and tensor or expert parallelism.
"""
