"""`BlockPolicy`, the result of `apply_block_checkpointing`."""

from dataclasses import dataclass

from paraminit.base.sizes import format_size

MODES = ("full", "selective", "offload")


@dataclass(frozen=True, repr=False)
class BlockPolicy:
    """The modules that are checkpointed, and their modes.

    A policy prints block by block, and can be passed back in as a target. It refers to modules by
    name only.
    """

    modes: dict[str, str]
    """The mode of each chosen module, by dotted name."""
    blocks: tuple[str, ...]
    """The dotted names of all blocks, chosen or not."""
    activation_bytes: int | None = None
    """Predicted from `example_inputs`: the bytes that the forward pass leaves allocated."""
    peak_bytes: int | None = None
    """The predicted peak of the step, without the weights and their finished gradients."""
    recomputed_flops: int | None = None
    """The matmul, convolution and attention FLOPs that the backward pass repeats."""

    @property
    def target(self) -> dict[str, list[str]]:
        """The same choice as plain data, for JSON, YAML or TOML. It needs no `blocks` or `mode`."""
        target: dict[str, list[str]] = {}
        for name, mode in self.modes.items():
            # A leading dot distinguishes a child of the root from a class name or a count.
            target.setdefault(mode, []).append(name if "." in name else f".{name}")
        return target

    def __repr__(self) -> str:
        rows: dict[str, list[str]] = {block: [] for block in self.blocks}
        for name, mode in self.modes.items():
            block = name
            while block and block not in rows:
                block = block.rpartition(".")[0]
            part = name[len(block) + 1 :] if block else ""
            rows.setdefault(block or name, []).append(f"{part}: {mode}" if part else mode)
        width = max(map(len, rows), default=0)
        lines = [f"{name:{width}}  {', '.join(parts) or '-'}" for name, parts in rows.items()]
        if self.activation_bytes is not None and self.peak_bytes is not None:
            lines.append(
                f"activations {format_size(self.activation_bytes)}, "
                f"at their peak {format_size(self.peak_bytes)}; "
                f"{self.recomputed_flops:.3g} FLOPs recomputed"
            )
        return "\n".join(lines) or "no blocks"
