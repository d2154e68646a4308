"""Low-precision weight storage, and low-precision and fast norms."""
