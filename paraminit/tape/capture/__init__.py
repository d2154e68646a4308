"""Intercept the operators of a block, and decide which to record and which to run now."""
