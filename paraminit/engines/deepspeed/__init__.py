"""DeepSpeed, at every ZeRO stage, and with its tensor, expert and pipeline parallelism.

The folder has two halves. For filling a lazy model, read builder.py first and then start.py. For
loading and saving a model that DeepSpeed has split, read unmodified.py and then split.py.

A "partition" is ZeRO-3's flat shard of a parameter. AutoTP and AutoEP are DeepSpeed's automatic
tensor and expert parallelism. `mpu=` is the argument of `deepspeed.initialize` that gives the
process groups of a model which splits its own layers, in Megatron's style.
"""
