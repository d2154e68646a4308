"""Join checkpoints to a model: which tensor goes where, and which part of it this rank reads."""

from paraminit.fill.loading.load import Load, Mismatch, check_options
from paraminit.fill.loading.rename import Rename

__all__ = ["Load", "Mismatch", "Rename", "check_options"]
