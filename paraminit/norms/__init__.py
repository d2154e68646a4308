"""Keep norms in low precision under autocast, or run them on faster kernels.

A norm is changed in place, by putting a *front* class with another forward before its own class
(layers.py, reclass.py). A *hand-written* norm is an RMSNorm that does not derive from torch's, as
in transformers' models. A faster kernel is used only if check.py finds that it gives the same
results. Read apply.py first.
"""
