"""Join checkpoints to a model: which tensor goes where, and which part of it this rank reads."""

from paraminit.fill.loading.load import Load, Mismatch, check_options
from paraminit.fill.loading.outcome import StoredIn, stored_in, with_loads
from paraminit.fill.loading.rename import Rename

__all__ = ["Load", "Mismatch", "Rename", "StoredIn", "check_options", "stored_in", "with_loads"]
