"""The transaction that takes regions from sources to engines, on all ranks or none."""
