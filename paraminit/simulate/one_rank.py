"""Give a twin the shapes and the allocations that the first rank of a split would have.

The real styles need process groups, and those for experts read token counts, which fake tensors
lack. Here a collective only allocates what the real one would, and routing is balanced.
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
    """As `split` does for a mesh of `ranks`. Returns each new parameter with its whole shape."""
    parts: dict[nn.Parameter, nn.Parameter] = {}
    for rule in rules:
        module, held = rule.module, parameters_of(rule.module)
        for style in filter(None, (rule.style, *rule.parameters.values())):
            if styles.cut_of(style, module) is None:
                raise ValueError(
                    f"What the style {style!r} of {rule.name} allocates is not known, so its "
                    "memory cannot be worked out beforehand."
                )
        for key, dim in rule.dims().items():
            if (whole := held[key]) not in parts:
                shape = _with_size(whole.shape, dim, -(-whole.size(dim) // ranks))
                part = torch.empty(shape, dtype=whole.dtype, device="meta")
                parts[whole] = nn.Parameter(part, whole.requires_grad)
            held[key] = parts[whole]
        if forward := _forward_for(rule, ranks, tensor_ranks):
            vars(module)["forward"] = partial(forward, module.forward)
        cut = rule.cut or SplitDims()
        is_colwise = (cut.weight, cut.output) == (styles.ROWS, -1)
        if is_colwise and not getattr(rule.style, "use_local_output", True):
            vars(module)[_SPLIT_OUTPUT] = len(held["weight"])
    return {part: tuple(whole.shape) for whole, part in parts.items()}


def split_output_widths(twin: nn.Module) -> set[int]:
    """One rank's part of each output that a real layer would return as a split DTensor."""
    return {vars(each)[_SPLIT_OUTPUT] for each in twin.modules() if _SPLIT_OUTPUT in vars(each)}


def _forward_for(rule: PlanEntry, ranks: int, tensor_ranks: int) -> Forward | None:
    module, cut = rule.module, rule.cut or SplitDims()
    if rule.style == styles.DISPATCH:
        vars(module)["num_experts"] //= ranks
        return partial(_experts, tensor_ranks)
    if is_instance(rule.style, styles.TORCH_STYLES, "PrepareModuleInput"):
        return partial(_prepared, _moves_of(rule.style), ranks)
    if cut.weight is None:
        return None
    if isinstance(module, nn.Embedding):
        module.padding_idx = None  # it may be another rank's row
        rows = module.num_embeddings if cut.weight == styles.ROWS else 0
        return partial(_embedding, cut, ranks, rows, module.embedding_dim)
    return partial(_linear, cut, ranks, vars(module)["out_features"])


def _linear(
    cut: SplitDims, ranks: int, width: int, forward: Forward, x: Tensor, *rest: Any
) -> Tensor:
    if cut.weight == styles.COLUMNS:
        return _summed(forward(_moved(x, cut.input, -1, ranks), *rest), cut.output, ranks)
    if cut.input is None:  # each rank has a term of the input's gradient
        x = _Collective.apply(x, None, x.shape)
    output = forward(_moved(x, cut.input, None, ranks), *rest)
    return _moved(output, -1, cut.output, ranks, width)


def _embedding(
    cut: SplitDims, ranks: int, rows: int, width: int, forward: Forward, x: Tensor
) -> Tensor:
    output = forward(_moved(x, cut.input, None, ranks))
    if not rows:
        return _moved(output, -1, cut.output, ranks, width)
    if output.requires_grad:  # DTensor makes the gradient of all rows, and then keeps a part
        output.register_hook(partial(_borrow, (rows + rows // ranks) * width))
    return _summed(output, cut.output, ranks)


def _borrow(numel: int, like: Tensor) -> None:
    like.new_empty(numel)


def _experts(
    tensor_ranks: int, forward: Forward, tokens: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """A row is sent for each choice of each token, and as many arrive."""
    count = len(tokens)
    if tensor_ranks > 1:
        tokens, weights = (_moved(each, None, 0, tensor_ranks) for each in (tokens, weights))
    rows = choices.new_empty(weights.numel())
    sent = tokens[rows]
    arrived = _Collective.apply(sent, sent.shape, sent.shape)
    del sent
    results = forward(arrived, rows.unsqueeze(1), arrived.new_ones(len(rows), 1))
    del arrived
    returned = _Collective.apply(results, results.shape, results.shape)
    ordered = torch.empty_like(returned).index_put_((rows,), returned)
    output = (ordered.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(1)
    return _moved(output, 0 if tensor_ranks > 1 else None, None, tensor_ranks, count).to(tokens)


def _moves_of(style: Any) -> dict[int | str, tuple[int | None, int | None]]:
    """For each argument, by place or keyword, the dimension that is split before and after."""
    given = dict(enumerate(style.input_layouts or ())) | style.input_kwarg_layouts
    wanted = dict(enumerate(style.desired_input_layouts or ())) | style.desired_input_kwarg_layouts
    return {key: (dim_in(given[key]), dim_in(wanted[key])) for key in given if wanted.get(key)}


def _prepared(moves: Any, ranks: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    def moved(key: int | str, value: Any) -> Any:
        return _moved(value, *moves[key], ranks) if key in moves else value  # type: ignore[call-arg]

    keywords = {key: moved(key, value) for key, value in kwargs.items()}
    return forward(*(moved(place, value) for place, value in enumerate(args)), **keywords)


def _moved(x: Tensor, before: int | None, after: int | None, ranks: int, whole: int = 0) -> Tensor:
    """From being split along `before` to along `after`. `whole` is the size of the first."""
    if before == after:
        return x
    shape = x.shape
    if before is not None:
        shape = _with_size(shape, before, whole or shape[before] * ranks)
    if after is not None:
        shape = _with_size(shape, after, -(-shape[after] // ranks))
    return _Collective.apply(x, shape, x.shape)


def _summed(term: Tensor, after: int | None, ranks: int) -> Tensor:
    if after is None:
        return _Collective.apply(term, term.shape, None)
    return _moved(term, None, after, ranks)


def _with_size(shape: torch.Size, dim: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = size
    return torch.Size(sizes)


class _Collective(torch.autograd.Function):
    """Gives a new tensor of one shape, and a new gradient of another. None passes it through."""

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
    # A gather joins its parts along the first dimension, and copies them if another is wanted.
    is_rearranged = math.prod(shape) > sent.numel() and shape[0] == len(sent)
    return sent.new_empty(shape).clone() if is_rearranged else sent.new_empty(shape)
