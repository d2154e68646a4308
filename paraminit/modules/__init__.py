"""Tools for plain `nn.Module` trees: walking them, selecting modules, and hooks.

A "holding" is one place where a module refers to a tensor (holdings.py, the file to read first). A
"selector" is a user's way to name modules (matcher.py). In this folder a "block" is a repeated unit
of a model, such as a transformer block, and a "stack" is the container that blocks are numbered in
(selector.py, repeats.py).
"""
