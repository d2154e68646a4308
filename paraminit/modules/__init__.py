"""Tools for plain `nn.Module` trees: the block selector, hooks and surgery."""
