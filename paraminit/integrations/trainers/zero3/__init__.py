"""Under `enable()`, make a lazy model behave like one that `zero.Init` has partitioned."""
