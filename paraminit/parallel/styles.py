"""Describe how each style splits a layer's weight, input and output."""

from typing import Any, NamedTuple

from torch import nn

from paraminit.introspection import is_instance

ROWS, COLUMNS = -2, -1
DISPATCH = "ep_dispatch_experts"
TORCH_STYLES = "torch.distributed.tensor.parallel"


class SplitDims(NamedTuple):
    """The dimensions along which a layer's weight, input and output are split. None means whole."""

    weight: int | None = None
    input: int | None = None
    output: int | None = None

    @property
    def is_self_contained(self) -> bool:
        """Whether the input and output are whole, so that other layers cannot notice the split."""
        return self.input is None and self.output is None

    def dim_of(self, key: str, parameter: nn.Parameter) -> int | None:
        """Return the dimension along which the layer's parameter `key` is split, or None."""
        if self.weight is None or (key == "bias" and self.weight == COLUMNS):
            return None
        return self.weight % parameter.dim()


# `nn.Linear` keeps its weight transposed, so "colwise" splits the rows of `weight`, and "rowwise"
# its columns.
COLWISE, ROWWISE = SplitDims(ROWS, output=-1), SplitDims(COLUMNS, input=-1)
_BY_NAME = {
    **dict.fromkeys(("colwise", "packed_colwise"), COLWISE),
    **dict.fromkeys(("rowwise", "packed_rowwise"), ROWWISE),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_rowwise"), SplitDims(ROWS)),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_colwise"), SplitDims(COLUMNS)
    ),
    "grouped_gemm": SplitDims(0),
    **dict.fromkeys(("replicate", "replicated_with_grad_allreduce", "local_params"), SplitDims()),
    **dict.fromkeys(("all_reduce", "mla_kv_a_proj", "moe_tp_experts", DISPATCH), SplitDims()),
}
# The `unit_` styles repeat heads if the degree does not divide them, on a mesh that FSDP2 cannot
# join. So the plain styles replace them.
ALIASES = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}


def cut_of(style: Any, module: nn.Module) -> SplitDims | None:
    """Return how a style name or `ParallelStyle` splits `module`, or None if that is not known."""
    if isinstance(style, str):
        return _BY_NAME.get(style)
    for name, weight in (("ColwiseParallel", ROWS), ("RowwiseParallel", COLUMNS)):
        if is_instance(style, TORCH_STYLES, name):
            weight = ROWS + COLUMNS - weight if isinstance(module, nn.Embedding) else weight
            return SplitDims(
                weight, dim_in(style.input_layouts[0]), dim_in(style.output_layouts[0])
            )
    others = ("SequenceParallel", "PrepareModuleInput")
    return SplitDims() if any(is_instance(style, TORCH_STYLES, name) for name in others) else None


def dim_in(placement: Any) -> int | None:
    """Return the dimension that `placement` shards, or None."""
    return getattr(placement, "dim", None)
