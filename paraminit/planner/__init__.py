"""What a recipe will cost each rank.

The model's step is traced once, on fake tensors, into a timeline. An engine's own allocations are
then replayed along that timeline, which takes no longer for a thousand ranks than for two.
"""
