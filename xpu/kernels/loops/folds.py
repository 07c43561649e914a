"""Folding operands 1 and 2 along axes: a row or a column to a result, in any order.

That suits integer sums and maxima, whose bits do not depend on the order. Floats have sums.py.
"""

from xpu.core.iteration import Operands, blocks, coalesce
from xpu.kernels.loops.layout import Body, largest_input
from xpu.kernels.loops.schedules import schedule
from xpu.kernels.placement import streamed
from xpu.runtime.program import Builder

# Past these, a row or a column is shared out, or one thread or team would hold up the device.
LONGEST_ROW = 1 << 14
LONGEST_COLUMN = 256

_SHORTEST_PART = 32  # of a column that is shared out
_SHORT_AXIS = 64
_ALIGNED_ROWS = 16  # Rows of any length that are this many apart are aligned alike.


def fits_one_pass(operands: Operands) -> bool:
    """Whether the last axis is short enough for `fold_whole`."""
    return operands[0].shape[-1] <= (LONGEST_ROW if _lies_in_rows(operands) else LONGEST_COLUMN)


def fold_whole(builder: Builder, body: Body, operands: Operands) -> None:
    """Fold the last axis. Each result is finished once, and stored in operand 0."""
    for piece in streamed(builder, _along_last(operands), body.written, keep_last=True):
        loops = schedule(builder)
        fold = loops.fold_rows if _lies_in_rows(piece) else loops.fold_columns
        fold(builder, body, _along_last(piece))


def fold_parts(builder: Builder, body: Body, operands: Operands) -> None:
    """Fold every axis on which operand 0 has stride 0, in parts that the body merges atomically.

    The written operands hold their starting values, and kernels reach them in place.
    """
    for piece in streamed(builder, coalesce(operands, lead=largest_input(operands)), body.written):
        shape = piece[0].shape
        folded = [d for d in range(len(shape)) if piece[0].strides[d] == 0]
        if folded:
            is_long = shape[folded[-1]] >= _SHORT_AXIS
            along = folded[-1] if is_long else max(folded, key=shape.__getitem__)
            order = [*(d for d in range(len(shape)) if d != along), along]
            piece = [view.permuted(order) for view in piece]
        else:
            piece = [view.with_axis(len(shape)) for view in piece]
        if _lies_in_rows(piece):
            for part in blocks(piece, piece[0].ndim - 1, LONGEST_ROW):
                schedule(builder).fold_rows(builder, body, _along_last(part))
        else:
            _share_out_columns(builder, body, piece)


def _along_last(operands: Operands) -> Operands:
    return coalesce(operands, lead=largest_input(operands), keep_last=True)


def _lies_in_rows(operands: Operands) -> bool:
    lead = operands[largest_input(operands)]
    across = [abs(s) for n, s in zip(lead.shape[:-1], lead.strides, strict=False) if n > 1 and s]
    return abs(lead.strides[-1]) <= min(across, default=abs(lead.strides[-1]))


def _share_out_columns(builder: Builder, body: Body, operands: Operands) -> None:
    """Deal rows out in turn, so that together the threads move through memory from end to end."""
    loops, last = schedule(builder), operands[0].ndim - 1
    length = operands[0].shape[last]
    wanted = builder.info.units * loops.columns_per_unit(operands[1])  # More would only add merges.
    parts = min(wanted // (operands[0].size // length), length // _SHORTEST_PART)
    if parts > _ALIGNED_ROWS:
        parts -= parts % _ALIGNED_ROWS
    if parts < 2:
        loops.fold_columns(builder, body, _along_last(operands))
        return
    dealt = [view.blocked(last, 0, length // parts, parts) for view in operands]
    turned = [view.permuted([*range(last), last + 1, last]) for view in dealt]
    loops.fold_columns(builder, body, _along_last(turned))
    if rest := length % parts:
        _share_out_columns(builder, body, [v.narrowed(last, length - rest, rest) for v in operands])
