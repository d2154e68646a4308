"""This process as one rank of a job: its device, its peers, and its shard of a DTensor.

A rank's "peers" are the ranks that share a model with it. Read peers.py first: it explains how an
error on one rank is raised on all ranks, so that none hangs in a collective.
"""
