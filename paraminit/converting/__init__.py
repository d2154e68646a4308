"""`paraminit convert`: any checkpoint that can be read, as a folder for `from_pretrained`."""
