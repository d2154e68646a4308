"""Compute any region of a recorded value: plan the work, run it, and upload the result.

Read run.py first. It uses planning.py to find what a region is made from, jobs.py to spread the
work over threads, execution.py to compute each part, and upload.py to copy to a device.

- A "segment" is a part of the wanted tensor that comes from one node.
- A "program" lists the temporaries that a segment's operands need, each with its own segments.
- A "job" is all the work for one tensor: its segments, cut into chunks, with their programs.
- A "session" has the threads, buffers and cache that the replays of one fill share.
"""
