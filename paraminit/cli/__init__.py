"""The `paraminit` command."""
