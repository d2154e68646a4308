"""FSDP2, and every other layout that is made of DTensors.

Read sharding.py first, which implements `paraminit.shard`. A model's "splits" are the meshes that
tensor or expert parallelism has already put parameters on, before FSDP2 shards them.
"""
