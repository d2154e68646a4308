"""Frozen weights stored in a small dtype, and upcast for each operation that reads them."""
