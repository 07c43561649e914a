"""Running sums along the last axis: the host's side of kernels_src/ops/cumsum.

A row of one block takes one pass. A longer one does too where blocks can wait for each other.
Elsewhere it takes three: the blocks' totals, their running sums, and the blocks again.
"""

import math
from functools import partial

from xpu.arrays.view import View
from xpu.reference.scans import BLOCK
from xpu.runtime.call import LAUNCH_LIMIT, Call
from xpu.runtime.spaces import Space, hosted_in, runs, simplify
from xpu.walks import layout
from xpu.walks.elementwise import fill_with_zeros
from xpu.walks.layout import Body, Tiling

_GROUP = 256
_PACK = 16  # elements in a CPU's vector
_ROWS_PER_UNIT = 64  # From here on, a thread for each row keeps a GPU busy.

# The type of the sums in C, in OpenCL's vector names and in xpu.h's. Signed sums wrap alike.
_SUMS = {
    ("float", 4): ("float", "float", "f32"),
    ("float", 8): ("double", "double", "f64"),
    ("int", 4): ("uint32_t", "uint", "u32"),
    ("int", 8): ("uint64_t", "ulong", "u64"),
}

Defines = dict[str, int | str]


def scan(call: Call, sums: View, terms: View, mask: View | None) -> None:
    is_float = sums.dtype.startswith("float")
    soft = sums.dtype == "float64" and not ("fp64" in call.device.features or call.on_simd)
    names = _SUMS["float" if is_float and not soft else "int", sums.itemsize]
    defines: Defines = dict(zip(("SUM", "BUILTIN", "SUFFIX"), names, strict=True))
    defines.update(IS_FLOAT=int(is_float), SOFT=int(soft), SUM_SIZE=sums.itemsize)
    defines.update(MASKED=int(mask is not None))
    space, length = layout.space_of(sums.shape, [sums, terms, mask]), sums.shape[-1]
    resident = not hosted_in(space)
    if length <= BLOCK:
        _sweep(call, defines, "ALONE", space)
    elif call.variant == "lookback" and resident and length <= LAUNCH_LIMIT:
        _sweep(call, defines, "LOOK_BACK", space)
    else:
        _scan_in_three_passes(call, defines, space)


def _scan_in_three_passes(call: Call, defines: Defines, space: Space) -> None:
    *rows, length = space[0].shape
    last = len(rows)
    carries = call.scratch((*rows, -(-length // BLOCK)), space[0].dtype, space[1].axis_order())
    parts = [
        [
            *(view.blocked(last, start, count, extent) for view in space[:3]),
            carries.narrowed(last, start // BLOCK, count).with_axis(last + 1, extent),
        ]
        for start, count, extent in runs(length, BLOCK)
    ]
    _, terms, mask, totals = parts[0]  # No block comes after a short one.
    _sweep(call, defines, "TOTALS", layout.space_of(terms.shape, [None, terms, mask, totals]))
    chains = simplify(layout.space_of(carries.shape, [carries]), keep_last=True)
    call.sweep(chains, {0}, partial(_launch_carries, call, defines), keep_last=True)
    for part in parts:
        _sweep(call, defines, "CARRIED", part)


def _launch_carries(call: Call, defines: Defines, space: Space) -> None:
    body, modes = Body("cumsum/carries.c", defines), layout.stepped_modes(space)
    if call.on_simd:
        layout.launch_cpu(call, body, "ROWS", space, modes)
    else:
        layout.launch_gpu(call, body, "ROWS", space, modes, Tiling(group=32))


def _sweep(call: Call, defines: Defines, which: str, space: Space) -> None:
    work = partial(_launch, call, {**defines, "PASS": which})
    written = {3} if which == "TOTALS" else {0}
    call.sweep(simplify(space, lead=1, keep_last=True), written, work, keep_last=True)


def _launch(call: Call, defines: Defines, space: Space) -> None:
    *rows, length = space[0].shape
    across = rows[-1] > 1 and abs(space[1].strides[-2]) < abs(space[1].strides[-1])
    if call.on_simd:
        _launch_on_cpu(call, defines, space, length >= _PACK and not (across and rows[-1] >= 4))
        return
    plentiful = math.prod(rows) >= call.facts.units * _ROWS_PER_UNIT or length <= 8
    if call.facts.max_group < _GROUP or (across and plentiful and length <= BLOCK):
        body = Body("cumsum/serial.c", {**defines, "ALONG": 0})
        tiling = Tiling(chunks=16, group=min(64, call.facts.max_group))
        layout.launch_gpu(call, body, "ROWS", space, layout.stepped_modes(space), tiling)
    else:
        _launch_teams(call, defines, space)


def _launch_on_cpu(call: Call, defines: Defines, space: Space, along: bool) -> None:
    modes = [layout.cpu_mode(view, -1 if along else -2) for view in space]
    chunks = 1 if along and space[0].shape[-1] < 4 * _PACK else 4
    body = Body("cumsum/serial.c", {**defines, "ALONG": int(along), "CHUNKS": chunks})
    layout.launch_cpu(call, body, "ROWS", space, modes, granule=1 if along else _PACK)


def _launch_teams(call: Call, defines: Defines, space: Space) -> None:
    *rows, length = space[0].shape
    tiling, blocks = _team_tiling(call, space), -(-length // BLOCK)
    if defines["PASS"] == "LOOK_BACK":
        words = 2 + math.prod(rows) * blocks * space[0].itemsize // 2
        board = call.scratch((words,), "uint32", (0,))
        fill_with_zeros(call, board)
        space = [*space[:3], board.relaid(space[0].shape, [0] * space[0].ndim)]
    aligned = all(
        view.strides[-1] == view.itemsize
        and view.narrowed(view.ndim - 1, 0, 1).is_aligned(tiling.width * view.itemsize)
        for view in space[:2]
        if view.constant is None
    )
    body = Body("cumsum/teams.c", {**defines, "ALIGNED": int(aligned)})
    layout.launch_gpu(call, body, "ROWS", space, layout.stepped_modes(space), tiling, blocks)


def _team_tiling(call: Call, space: Space) -> Tiling:
    """Two chunks to a thread, and more only once a team is a whole band, or a whole group."""
    width = layout.VECTOR_BYTES // max(space[1].itemsize, 4)
    row_chunks = layout.team_for(min(space[0].shape[-1], BLOCK), width)
    team = min(max(row_chunks // 8, min(row_chunks // 2, 32), 1), call.facts.max_group)
    return Tiling(width, row_chunks // team, max(team, _GROUP), team)
