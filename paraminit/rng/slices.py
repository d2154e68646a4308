"""Make any slice of a random fill, without making the rest.

The native sampler makes the values where it can. Otherwise a private generator jumps to the slice,
and torch's own kernel makes them. `normal_` works in groups of 16 elements. If its size is no
multiple of 16, it draws the last 16 elements again, so these are written in a second step.
"""

from collections.abc import Iterator

import torch

from paraminit._compat import torch_rng
from paraminit.rng import native
from paraminit.rng.draw import GROUP, Draw
from paraminit.rng.native import Rows
from paraminit.rng.position import Position
from paraminit.rng.rules import DrawRule, rule_for

_PIECE = 1 << 18  # elements in a temporary
_WIDEST_DRAWN_GAP = 1 << 12  # drawing through a gap this short is faster than skipping it


def fill(
    draw: Draw, position: Position, start: int, out: torch.Tensor, row_stride: int | None = None
) -> None:
    """Write elements of `draw`, as made from `position` and then cast, into the CPU tensor `out`.

    A 1-D `out` gets the elements from `start` on. Row r of a 2-D `out` gets those from
    `start + r * row_stride` on. Thread-safe, and the GIL is released while it works.
    """
    rows = checked_rows(draw, start, out, row_stride)
    if not rows.rows or not rows.columns:
        return
    rule = rule_for(draw)
    _write(draw, rule, position, rows, out)
    redraw = rule.redraw_offset(draw)
    if redraw is not None and rows.stop > draw.numel - GROUP:
        _write_last_group(draw, rule, position.after(redraw), rows, out)


def checked_rows(draw: Draw, start: int, out: torch.Tensor, row_stride: int | None) -> Rows:
    """Check the arguments of `fill`, and return the rows of the draw that they select."""
    shape, strides = out.shape, out.stride()
    if not out.is_cpu or len(shape) not in (1, 2) or (strides[-1] != 1 and shape[-1] > 1):
        raise ValueError(
            "out must be a 1-D or 2-D CPU tensor with contiguous rows, but it has shape "
            f"{tuple(shape)} and strides {strides} on {out.device}."
        )
    count, columns = shape if len(shape) == 2 else (1, shape[0])
    rows = Rows(start, count, columns, columns if row_stride is None or count < 2 else row_stride)
    if rows.stride < columns:
        raise ValueError(f"row_stride={row_stride} is shorter than a row of {columns} elements.")
    if count and columns:
        if start < 0 or rows.stop > draw.numel:
            raise ValueError(f"Elements [{start}, {rows.stop}) are not all among {draw.numel}.")
        if not out.data_ptr():
            raise ValueError(
                f"out must have memory of its own; this {type(out).__name__} has none."
            )
    return rows


def _write(draw: Draw, rule: DrawRule, position: Position, rows: Rows, out: torch.Tensor) -> None:
    """Write `rows` of the draw as if it had no end."""
    if rule.variant and native.can_store(draw.dtype, out.dtype):
        native.sample(draw, rule.variant, position.anchor, position.offset, rows, out)
        return
    # Inference mode permits writing to any tensor, whichever mode made it.
    with torch_rng.without_modes(), torch.inference_mode():
        pieces = _pieces(rows, out if out.dim() == 2 else out[None], draws_gaps=not rule.variant)
        if rule.variant:
            for piece, target in pieces:
                values = draw.empty(target.numel()).view(target.shape)
                native.sample(draw, rule.variant, position.anchor, position.offset, piece, values)
                target.copy_(values)
        else:
            _write_with_torch(draw, rule, position, pieces)


def _pieces(rows: Rows, out: torch.Tensor, draws_gaps: bool) -> Iterator[tuple[Rows, torch.Tensor]]:
    """Split `rows` and `out` alike, in order, into pieces that fit a temporary."""
    height = max(_PIECE // (rows.stride if draws_gaps else rows.columns), 1)
    if draws_gaps and rows.stride - rows.columns > _WIDEST_DRAWN_GAP:
        height = 1
    for row in range(0, rows.rows, height):
        for column in range(0, rows.columns, _PIECE):
            target = out[row : row + height, column : column + _PIECE]
            start = rows.start + row * rows.stride + column
            yield Rows(start, target.shape[0], target.shape[1], rows.stride), target


def _write_with_torch(
    draw: Draw, rule: DrawRule, position: Position, pieces: Iterator[tuple[Rows, torch.Tensor]]
) -> None:
    """Make the pieces with torch's own kernel, in whole groups of 16 elements."""
    generator = torch.Generator("cpu")
    # The generator jumps to each piece from the start of the previous piece, unless it is there
    # already.
    state, state_at, generator_at = position.generator().get_state(), 0, None
    for piece, target in pieces:
        lead = piece.start % GROUP
        first, span = piece.start - lead, piece.stop - piece.start + lead
        span += -span % GROUP
        if first != generator_at:
            torch_rng.advance(state, (first - state_at) * rule.width, native.kernel().move_window)
            generator.set_state(state)
            state_at = first
        generator_at = first + span
        if target.dtype == draw.dtype and target.numel() == span and target.is_contiguous():
            draw.run(target, generator)
        else:
            values = draw.run(draw.empty(span), generator)
            target.copy_(values.as_strided(target.shape, (piece.stride, 1), lead))


def _write_last_group(
    draw: Draw, rule: DrawRule, position: Position, rows: Rows, out: torch.Tensor
) -> None:
    """Overwrite the part of `out` among the last 16 elements, which `normal_` draws again."""
    first = draw.numel - GROUP
    with torch_rng.without_modes(), torch.inference_mode():
        values = draw.empty(GROUP)
        _write(draw, rule, position, Rows(0, 1, GROUP, GROUP), values)
        for row in reversed(range(rows.rows)):
            stop = rows.start + row * rows.stride + rows.columns - first
            if stop <= 0:
                break
            count = min(stop, rows.columns)
            (out[row] if out.dim() == 2 else out)[-count:] = values[stop - count : stop]
