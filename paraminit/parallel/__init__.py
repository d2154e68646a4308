"""Tensor and expert parallelism, and gradient clipping under any layout.

A "plan" maps patterns of module names to "styles", and a style says how one layer is split, such as
by columns. A "rule" (`PlanEntry`) is the part of a plan that applies to one module. The "degree" is
the number of ranks that split each layer. A parameter that the plan does not split is "whole" here,
even if FSDP2 shards it. Read plans.py first, and then split.py.
"""
