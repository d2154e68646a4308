"""Give a twin the first rank's shapes and allocations under tensor or expert parallelism.

The real parallel styles need process groups, and those for experts read token counts, which fake
tensors lack. Here a collective only allocates what the real one would, and routing is balanced. A
layout is given as the dimension that is split, or None for a replicated tensor.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paraminit._compat.torch_module import parameters_of
from paraminit.introspection import is_instance
from paraminit.parallel import styles
from paraminit.parallel.plans import PlanEntry
from paraminit.parallel.styles import SplitDims, dim_in

Forward = Callable[..., Any]
WholeShapes = dict[nn.Parameter, tuple[int, ...]]
_SPLIT_OUTPUT = "_paraminit_split_output"


def shrink(rules: list[PlanEntry], ranks: int, tensor_ranks: int) -> WholeShapes:
    """Imitate `parallel.split.split` over `ranks` ranks, on the twin's modules in `rules`.

    `tensor_ranks` is the tensor-parallel degree, which may differ from `ranks` when the rules split
    experts. Return each new parameter with its whole shape.
    """
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for rule in rules:
        module, parameters = rule.module, parameters_of(rule.module)
        for style in (rule.style, *rule.parameters.values()):
            if style and styles.cut_of(style, module) is None:
                raise ValueError(
                    f"What the style {style!r} of {rule.name} allocates is not known, so its "
                    "memory cannot be worked out beforehand."
                )
        for key, dim in rule.dims().items():
            if (whole := parameters[key]) not in shards:
                shape = _with_size(whole.shape, dim, -(-whole.size(dim) // ranks))
                shard = torch.empty(shape, dtype=whole.dtype, device="meta")
                shards[whole] = nn.Parameter(shard, whole.requires_grad)
            parameters[key] = shards[whole]
        if forward := _forward_for(rule, ranks, tensor_ranks):
            vars(module)["forward"] = partial(forward, module.forward)
        cut = rule.cut or SplitDims()
        is_colwise = (cut.weight, cut.output) == (styles.ROWS, -1)
        if is_colwise and not getattr(rule.style, "use_local_output", True):
            vars(module)[_SPLIT_OUTPUT] = len(parameters["weight"])
    return {shard: tuple(whole.shape) for whole, shard in shards.items()}


def split_output_widths(twin: nn.Module) -> set[int]:
    """Return the local width of each output that a real layer would return as a split DTensor."""
    return {
        vars(module)[_SPLIT_OUTPUT] for module in twin.modules() if _SPLIT_OUTPUT in vars(module)
    }


def _forward_for(rule: PlanEntry, ranks: int, tensor_ranks: int) -> Forward | None:
    """Adapt the rule's module to one rank, and return a wrapper for its forward if it needs one."""
    module, cut = rule.module, rule.cut or SplitDims()
    if rule.style == styles.DISPATCH:
        vars(module)["num_experts"] //= ranks
        return partial(_experts, tensor_ranks)
    if is_instance(rule.style, styles.TORCH_STYLES, "PrepareModuleInput"):
        return partial(_prepared, _moves_of(rule.style), ranks)
    if cut.weight is None:
        return None
    if isinstance(module, nn.Embedding):
        module.padding_idx = None  # The padding row may be on another rank.
        rows = module.num_embeddings if cut.weight == styles.ROWS else 0
        return partial(_embedding, cut, ranks, rows, module.embedding_dim)
    return partial(_linear, cut, ranks, vars(module)["out_features"])


def _linear(
    cut: SplitDims, ranks: int, width: int, forward: Forward, x: Tensor, *rest: Any
) -> Tensor:
    if cut.weight == styles.COLUMNS:
        return _summed(forward(_redistributed(x, cut.input, -1, ranks), *rest), cut.output, ranks)
    if cut.input is None:  # The backward pass all-reduces the input's gradient.
        x = _Collective.apply(x, None, x.shape)
    output = forward(_redistributed(x, cut.input, None, ranks), *rest)
    return _redistributed(output, -1, cut.output, ranks, width)


def _embedding(
    cut: SplitDims, ranks: int, rows: int, width: int, forward: Forward, x: Tensor
) -> Tensor:
    output = forward(_redistributed(x, cut.input, None, ranks))
    if not rows:
        return _redistributed(output, -1, cut.output, ranks, width)
    # DTensor computes the gradient of all rows, and then keeps this rank's shard.
    if output.requires_grad:
        output.register_hook(partial(_borrow, (rows + rows // ranks) * width))
    return _summed(output, cut.output, ranks)


def _borrow(numel: int, like: Tensor) -> None:
    """Allocate `numel` elements and free them at once, so that the meter sees the peak."""
    like.new_empty(numel)


def _experts(
    tensor_ranks: int, forward: Forward, tokens: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Imitate the all-to-alls around the experts.

    One row is sent for each expert that a token chooses, and equally many rows arrive.
    """
    count = len(tokens)
    if tensor_ranks > 1:
        tokens, weights = (
            _redistributed(tensor, None, 0, tensor_ranks) for tensor in (tokens, weights)
        )
    rows = choices.new_empty(weights.numel())
    sent = tokens[rows]
    arrived = _Collective.apply(sent, sent.shape, sent.shape)
    del sent
    results = forward(arrived, rows.unsqueeze(1), arrived.new_ones(len(rows), 1))
    del arrived
    returned = _Collective.apply(results, results.shape, results.shape)
    ordered = torch.empty_like(returned).index_put_((rows,), returned)
    output = (ordered.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(1)
    return _redistributed(output, 0 if tensor_ranks > 1 else None, None, tensor_ranks, count).to(
        tokens
    )


def _moves_of(style: Any) -> dict[int | str, tuple[int | None, int | None]]:
    """Map each argument's position or keyword to its split dimension before and after `style`."""
    before = dict(enumerate(style.input_layouts or ())) | style.input_kwarg_layouts
    after = dict(enumerate(style.desired_input_layouts or ())) | style.desired_input_kwarg_layouts
    return {key: (dim_in(before[key]), dim_in(after[key])) for key in before if after.get(key)}


def _prepared(moves: Any, ranks: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Imitate `PrepareModuleInput`: redistribute the arguments, and then call `forward`."""

    def moved(key: int | str, value: Any) -> Any:
        return _redistributed(value, *moves[key], ranks) if key in moves else value  # type: ignore[call-arg]

    keywords = {key: moved(key, value) for key, value in kwargs.items()}
    return forward(*(moved(place, value) for place, value in enumerate(args)), **keywords)


def _redistributed(
    x: Tensor, before: int | None, after: int | None, ranks: int, whole: int = 0
) -> Tensor:
    """Imitate redistributing `x` from a split along `before` to a split along `after`.

    `whole` is the full size of the dimension `before`, by default `ranks` times the local size.
    """
    if before == after:
        return x
    shape = x.shape
    if before is not None:
        shape = _with_size(shape, before, whole or shape[before] * ranks)
    if after is not None:
        shape = _with_size(shape, after, -(-shape[after] // ranks))
    return _Collective.apply(x, shape, x.shape)


def _summed(term: Tensor, after: int | None, ranks: int) -> Tensor:
    """Imitate an all-reduce of `term`, or a reduce-scatter along the dimension `after`."""
    if after is None:
        return _Collective.apply(term, term.shape, None)
    return _redistributed(term, None, after, ranks)


def _with_size(shape: torch.Size, dim: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = size
    return torch.Size(sizes)


class _Collective(torch.autograd.Function):
    """Allocates an output of `shape`, and in the backward pass a gradient of shape `back`.

    If a shape is None, that direction passes its tensor through.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size | None, back: torch.Size | None) -> Tensor:
        ctx.back = back
        return _received(x, shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _received(gradient, ctx.back), None, None


def _received(sent: Tensor, shape: torch.Size | None) -> Tensor:
    if shape is None:
        return sent.view_as(sent)
    # An all-gather joins the shards along the first dimension. Any other dimension takes a copy.
    is_rearranged = math.prod(shape) > sent.numel() and shape[0] == len(sent)
    return sent.new_empty(shape).clone() if is_rearranged else sent.new_empty(shape)
