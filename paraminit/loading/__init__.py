"""Join checkpoints to a model: which tensor goes where, and which part of it this rank reads."""

from paraminit.loading.load import Load, Mismatch, check_options
from paraminit.loading.outcome import StoredIn, stored_in
from paraminit.loading.rename import Rename

__all__ = ["Load", "Mismatch", "Rename", "StoredIn", "check_options", "stored_in"]
