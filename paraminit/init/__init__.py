"""The context, the parameters that it makes, and `materialize`."""
