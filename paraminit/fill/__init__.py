"""Give a lazy model its values, as one transaction that succeeds on all ranks or on none.

Read transaction.py first. The other files are its steps. Most of them check that ranks which share
a tensor would compute the same values, so that the tensor need not be sent.

A "target" is one tensor to fill, with all of its names in the model (managed/targets.py). A
tensor's "draws" are the positions in the random stream that its random values come from. A tensor
is "shared" across ranks if a mesh, DeepSpeed or `group=` declares that it is the same tensor on all
of them. It is "proved" equal if the ranks know that without comparing its values.
"""
