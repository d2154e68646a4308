"""FSDP1, which keeps the parameters of each unit in one flat tensor.

FSDP1 cannot flatten placeholders, so it is given "stand-ins": real parameters of the right shapes,
whose values are noise. Read wrapping.py first.
"""
