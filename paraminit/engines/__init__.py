"""Engines say which part of each tensor this rank owns."""
