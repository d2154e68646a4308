"""Tools for plain `nn.Module`s: selecting, hooking and replacing them."""
