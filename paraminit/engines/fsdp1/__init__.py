"""FSDP1, which keeps the parameters of each unit in one flat tensor."""
