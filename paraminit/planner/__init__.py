"""Estimate how much memory a recipe needs on each rank, without launching the job.

One training step is traced on fake tensors into a *timeline*: the events at which an engine acts,
with the bytes of activations at each (timeline.py). A *ledger* then replays the timeline and adds
the engine's own allocations (ledger.py, with subclasses in fsdp.py, zero3.py, replicated.py and
pipeline.py). That takes no longer for a thousand ranks than for two.

The *inventory* lists a model's weights as plain numbers, and a weight's *place* is its index in
that list. A *unit* is a module whose weights FSDP gathers together. A *part* of a ledger is a
category of memory, such as gradients. Read plan.py first, then estimator.py.
"""
