"""This process among the others: its device, its peers, and its part of a DTensor."""
