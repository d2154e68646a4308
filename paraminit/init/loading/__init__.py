"""Join checkpoints to a model: which tensor goes where, and which part of it this rank reads."""

from paraminit.init.loading.load import Load, Mismatch, check_options
from paraminit.init.loading.rename import Rename

__all__ = ["Load", "Mismatch", "Rename", "check_options"]
