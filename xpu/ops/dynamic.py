"""quantize_dynamic: find each group's scale, then quantize."""

from typing import Any

import numpy as np

from xpu import signatures
from xpu.arrays.view import View, host_view
from xpu.grid import Grid
from xpu.ops.quantize import write_codes
from xpu.quantized import Quantized
from xpu.reference.quantization import grid_of
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.runtime.spaces import simplify
from xpu.walks import folds, held_rows
from xpu.walks.elementwise import elementwise, fill_with_zeros
from xpu.walks.layout import Body, space_of


@replayable
def quantize_dynamic(
    x: Any,
    *,
    per: str = "row",
    block_size: int | None = None,
    dtype: Any = "int8",
    device: Device | str | None = None,
) -> Quantized:
    """Quantize `x` with a scale found for each group.

    A group is the whole `"tensor"`, a `"row"` (the last axis, split into blocks by `block_size`)
    or a `"column"` (all other axes). int8 is symmetric, with `scale = max|x| / 127`. uint8 spreads
    `min(x, 0)` to `max(x, 0)` over 0 to 255, with a zero point. A group of zeros gets the scale 1.
    A group with a NaN or an infinity gets the scale NaN and the codes 0.
    """
    x, (_, block_size, groups), dtype = signatures.quantize_dynamic(x, per, block_size, dtype)
    shifted, order = dtype == "uint8", x.axis_order()
    with Call("quantize_dynamic", device, {"x": x}) as call:
        codes = call.empty(x.shape, dtype, order)
        scale = call.empty(groups, "float32", order)
        if shifted:
            zero_point = call.empty(groups, dtype, order)
        else:
            zero_point = host_view("zero_point", np.zeros((1,) * x.ndim, dtype))
        grid = Grid(scale, zero_point, shifted, x.ndim - 1, block_size)
        for codes_part, x_part, *entries in grid.over(codes, x):
            quantize_groups(call, codes_part, x_part, Grid(entries[0], entries[1], shifted))
    parts = call.export(codes), call.export(scale), call.export(zero_point) if shifted else None
    return Quantized._trusted(*parts, block_size)


def quantize_groups(call: Call, codes: View, x: View, grid: Grid) -> None:
    """A group spans the axes on which the scale has the extent 1."""
    if not grid.scale.size:
        return
    if call.on_numpy:
        axes = tuple(d for d, extent in enumerate(grid.scale.shape) if extent == 1)
        scale, zero_point = grid_of(x.numpy(), axes, codes.dtype)
        grid.scale.assign(scale)
        if grid.shifted:
            grid.zero_point.assign(zero_point)
    elif x.size and _quantize_in_one_pass(call, codes, x, grid):
        return
    else:
        _find_grid(call, x, grid)
    write_codes(call, codes, x, grid)


def _quantize_in_one_pass(call: Call, codes: View, x: View, grid: Grid) -> bool:
    """Do it all in one kernel, if each group is a single row that the device can hold."""
    zero_point = grid.zero_point if grid.shifted else None
    space = simplify(space_of(x.shape, [codes, x, grid.scale, zero_point]), lead=1)
    rank = space[0].ndim
    spanned = [d for d in range(rank) if space[2].strides[d] == 0]
    if len(spanned) > 1:
        return False
    if spanned:
        space = [
            view.permuted([*(d for d in range(rank) if d != spanned[0]), *spanned])
            for view in space
        ]
    else:
        space = [view.with_axis(rank) for view in space]
    if not held_rows.can_hold(call, space):
        return False
    held_rows.hold_rows(call, Body("quantize_rows.c", {"SHIFTED": int(grid.shifted)}), space)
    return True


def _find_grid(call: Call, x: View, grid: Grid) -> None:
    defines = {"SHIFTED": int(grid.shifted)}
    shape, order = grid.scale.shape, grid.scale.axis_order()
    ranges = [call.scratch(shape, "uint32", order) for _ in range(1 + grid.shifted)]
    for words in ranges:
        fill_with_zeros(call, words)
    if x.size:
        space = space_of(x.shape, [ranges[0], x, None, *ranges[1:]])
        folds.fold_parts(call, Body("find_range.c", defines), space, written={0, 3})
    for result in (grid.scale, grid.zero_point)[: 1 + grid.shifted]:
        elementwise(call, Body("range_to_grid.c", defines), result, *ranges)
