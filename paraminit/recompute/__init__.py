"""Activation checkpointing by transformer block: choose what the backward pass recomputes.

A *target* says which modules to checkpoint (targets.py), and a *mode* says how: "full", "selective"
(selective.py) or "offload" (offload.py). A *policy* gives each chosen module its mode. A *budget*
finds a policy from a memory limit (budget.py, costs.py, search.py). Read apply.py first, then
forward.py, which runs a checkpointed module. state.py, attributes.py and tensors.py make a
recomputation start from the same state as the forward pass did.

A *stack* is a container of blocks, such as `model.layers`, within which they are numbered from 0. A
*role* is a kind of module that a target can name: "attention", "mlp" or "norm".
"""
