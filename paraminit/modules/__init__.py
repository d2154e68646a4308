"""Tools for plain `nn.Module` trees: walking them, selecting blocks, and hooks."""
