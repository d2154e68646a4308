"""`enable()`: lazy models in a training script that was not written for them."""
