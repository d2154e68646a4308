"""FSDP2, and every other layout that is made of DTensors."""
