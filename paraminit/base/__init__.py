"""General tools that the other folders share. They know nothing of models or ranks.

Three files define terms that the whole package uses. A box (boxes.py) is a rectangular region of a
tensor. A source (source.py) can read any box of one tensor. A view (views.py) is the shape, strides
and offset of a tensor in its storage. Read them in that order. The other files stand alone.
"""
