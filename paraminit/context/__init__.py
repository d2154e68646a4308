"""`InitContext`, and the calls that give its models values or look at them."""
