"""Compute any region of a recorded value: plan the work, run it, and upload the result."""
