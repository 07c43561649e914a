"""Folding operands 1 and 2 along axes: a row or a column to a result, in any order.

That suits integer sums and maxima, whose bits do not depend on the order.
"""

from functools import partial

from xpu.runtime.call import Call
from xpu.runtime.spaces import Space, blocks, simplify
from xpu.walks import layout
from xpu.walks.layout import Body, Tiling

# Past these, a row or a column is shared out, or one thread or team would hold up the device.
LONGEST_ROW = 1 << 14
LONGEST_COLUMN = 256

# Enough parts to fill a core or a multiprocessor. More would only add atomic merges.
_THREADS_PER_UNIT = 1024
_COLUMNS_PER_UNIT = 8192
_SHORTEST_PART = 32  # of a column that is shared out
_SHORT_AXIS = 64


def fits_one_pass(space: Space) -> bool:
    """Whether the last axis is short enough for `fold_whole`."""
    return space[0].shape[-1] <= (LONGEST_ROW if _lies_in_rows(space) else LONGEST_COLUMN)


def fold_whole(call: Call, body: Body, space: Space) -> None:
    """Fold the last axis. Each result is finished once, and stored in operand 0."""
    space = simplify(space, lead=_lead(space), keep_last=True)
    call.sweep(space, {0}, partial(_launch_whole, call, body), keep_last=True)


def fold_parts(call: Call, body: Body, space: Space, written: set[int]) -> None:
    """Fold every axis on which operand 0 has stride 0, in parts that the body merges atomically.

    The written operands hold their starting values, and the call reaches them in place.
    """
    call.sweep(simplify(space, lead=_lead(space)), written, partial(_launch_parts, call, body))


def _lead(space: Space) -> int:
    """The input with the most memory behind it, whose order a walk should follow."""
    return max((1, 2), key=lambda k: space[k].unbroadcast().size)


def _lies_in_rows(space: Space) -> bool:
    lead = space[_lead(space)]
    across = [abs(s) for n, s in zip(lead.shape[:-1], lead.strides, strict=False) if n > 1 and s]
    return abs(lead.strides[-1]) <= min(across, default=abs(lead.strides[-1]))


def _launch_whole(call: Call, body: Body, piece: Space) -> None:
    launch = _launch_rows if _lies_in_rows(piece) else _launch_columns
    launch(call, body, piece)


def _launch_parts(call: Call, body: Body, piece: Space) -> None:
    shape = piece[0].shape
    folded = [d for d in range(len(shape)) if piece[0].strides[d] == 0]
    if not folded:
        space = [view.with_axis(len(shape)) for view in piece]
    else:
        along = (
            folded[-1] if shape[folded[-1]] >= _SHORT_AXIS else max(folded, key=shape.__getitem__)
        )
        order = [*(d for d in range(len(shape)) if d != along), along]
        space = [view.permuted(order) for view in piece]
    if _lies_in_rows(space):
        for part in blocks(space, space[0].ndim - 1, LONGEST_ROW):
            _launch_rows(call, body, part)
    else:
        _share_out_columns(call, body, space)


def _share_out_columns(call: Call, body: Body, space: Space) -> None:
    """Deal rows out in turn, so that together the threads move through memory from end to end."""
    last = space[0].ndim - 1
    length = space[0].shape[last]
    columns = space[0].size // length
    per_unit = _COLUMNS_PER_UNIT
    if not call.on_simd:
        per_unit = min(per_unit, _THREADS_PER_UNIT * layout.chunk_width(space[1]))
    parts = min(call.facts.units * per_unit // columns, length // _SHORTEST_PART)
    if parts > layout.VECTOR_BYTES:
        parts -= parts % layout.VECTOR_BYTES  # so that rows of any length stay aligned
    if parts < 2:
        _launch_columns(call, body, space)
        return
    dealt = [view.blocked(last, 0, length // parts, parts) for view in space]
    _launch_columns(call, body, [view.permuted([*range(last), last + 1, last]) for view in dealt])
    if rest := length % parts:
        _share_out_columns(call, body, [view.narrowed(last, length - rest, rest) for view in space])


def _launch_rows(call: Call, body: Body, space: Space) -> None:
    space = simplify(space, lead=_lead(space), keep_last=True)
    inputs = [view for view in space[1:3] if view.constant is None]
    modes = layout.stepped_modes(space)
    if call.on_simd:
        modes[1:3] = map(layout.cpu_mode, space[1:3])
        layout.launch_cpu(call, body, "ROWS", space, modes)
        return
    tiling = _row_tiling(call, space, all(v.strides[-1] == v.itemsize for v in inputs))
    layout.launch_gpu(call, body, "ROWS", space, modes, tiling)


def _row_tiling(call: Call, space: Space, adjacent: bool) -> Tiling:
    length, group = space[0].shape[-1], min(256, call.facts.max_group)
    width = layout.chunk_width(space[1])
    if length % width and length < 8 * width:
        width = 4  # In a short row, wide chunks would leave most elements to be read singly.
    if not adjacent or length < width:
        width = 1
    chunks = min(layout.team_for(length, width), 2)
    team = min(layout.team_for(length, 4 * width if width > 1 else 8), group)
    return Tiling(width, chunks, group, team)


def _launch_columns(call: Call, body: Body, space: Space) -> None:
    space = simplify(space, lead=_lead(space), keep_last=True)
    tops = [view.permuted(range(view.ndim - 1)) for view in space]
    modes = layout.stepped_modes(space)
    if call.on_simd:
        for k in (1, 2):
            dense = tops[k].constant is None and tops[k].is_contiguous
            modes[k] = "DENSE" if dense else layout.cpu_mode(tops[k])
        layout.launch_cpu(call, body, "COLUMNS", space, modes, granule=256)
        return
    for width in (layout.chunk_width(space[1]), 4, 1):
        modes[1:3] = (layout.gpu_mode(tops[k], width, space[k].strides[-1]) for k in (1, 2))
        if tops[0].size % width == 0 and modes[_lead(space)] in ("DENSE", "ADJACENT"):
            break
    tiling = Tiling(width, 4 if width > 1 else 8, min(256, call.facts.max_group))
    layout.launch_gpu(call, body, "COLUMNS", space, modes, tiling)
