"""DeepSpeed, at every ZeRO stage."""
