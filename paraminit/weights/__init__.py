"""Checkpoints as sources: named tensors, of which any region can be read alone.

This folder knows nothing of modules or ranks.
"""

from paraminit.weights.checkpoint import Checkpoint
from paraminit.weights.opening import Weights, open_weights

__all__ = ["Checkpoint", "Weights", "open_weights"]
