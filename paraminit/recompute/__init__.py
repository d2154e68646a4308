"""Block checkpoint policies: what the backward pass recomputes."""
