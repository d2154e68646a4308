"""Norms that stay in low precision under autocast, and norms on faster kernels."""
