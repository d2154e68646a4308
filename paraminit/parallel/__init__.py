"""Tensor and expert parallelism: a model's plans, the degrees that suit them, and the split."""
