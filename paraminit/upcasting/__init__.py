"""Store frozen weights in a small dtype, and upcast them for each operation that reads them.

A *stored* weight is replaced by two parameters: *codes*, which are its low-precision bytes, and
*scales*, which give the exponent of a power-of-two factor for each output channel. The weight is
upcast to the *compute dtype*. Read stored.py first, then layer.py (the changed module) and view.py
(what `layer.weight` returns). apply.py has the entry points, choice.py picks the weights, and
codec.py does the arithmetic.
"""
