"""Rows that are read once and held, in registers or a cache, while a result is found for them.

Operands 0 and 1 have an element for each index. Operands 2 and 3 have one for each row.
"""

from functools import partial

from xpu.runtime.call import Call
from xpu.runtime.spaces import Space, simplify
from xpu.walks import layout
from xpu.walks.layout import Body, Tiling

_MAX_CHUNKS = 8  # for a thread, at 4 registers each
_LONGEST_CPU_ROW = 1 << 16
_LONGEST_STRIDED_ROW = {"cpu": 16, "gpu": 128}
_STRIDED_PER_THREAD = 32


def _is_adjacent(space: Space) -> bool:
    return all(view.strides[-1] == view.itemsize for view in space[:2])


def can_hold(call: Call, space: Space) -> bool:
    length = space[0].shape[-1]
    if not _is_adjacent(space):
        return length <= _LONGEST_STRIDED_ROW["cpu" if call.on_simd else "gpu"]
    if call.on_simd:
        return length <= _LONGEST_CPU_ROW
    return length <= call.facts.max_group * _MAX_CHUNKS * layout.chunk_width(space[1])


def hold_rows(call: Call, body: Body, space: Space) -> None:
    """Run a body that is a whole kernel over the rows along the last axis."""
    space = simplify(space, lead=1, keep_last=True)
    call.sweep(space, {0, 2, 3}, partial(_launch, call, body), keep_last=True)


def _launch(call: Call, body: Body, space: Space) -> None:
    modes = layout.stepped_modes(space)
    if call.on_simd:
        modes[:2] = map(layout.cpu_mode, space[:2])
        layout.launch_cpu(call, body, "ROWS", space, modes)
        return
    tiling, ragged = _tiling(call, space)
    body = body._replace(defines={**body.defines, "RAGGED": int(ragged)})
    layout.launch_gpu(call, body, "ROWS", space, modes, tiling)


def _tiling(call: Call, space: Space) -> tuple[Tiling, bool]:
    """The tiling, and whether rows start or end inside a chunk."""
    length, width = space[0].shape[-1], layout.chunk_width(space[1])
    starts = [view.narrowed(view.ndim - 1, 0, 1) for view in space[:2]]
    ragged = bool(length % width) or not all(v.is_aligned(width * v.itemsize) for v in starts)
    if not _is_adjacent(space) or (ragged and length < 4 * width):
        team = layout.team_for(length, _STRIDED_PER_THREAD)
        chunks = layout.power_of_two_above(-(-length // team))
        return Tiling(1, chunks, min(128, call.facts.max_group), team), False
    row_chunks = -(-(length + (width - 1) * ragged) // width)
    team = layout.team_for(row_chunks, 4)
    if ragged:  # The ends of a row hold up its whole team, so they should be a small part of it.
        team = max(layout.team_for(row_chunks, 16), min(team, 32))
    elif team > 256:  # Several groups must fit a multiprocessor, to load while another merges.
        team = layout.team_for(row_chunks, _MAX_CHUNKS)
    # Fewer than four neighbours would use only part of each sector that they fetch.
    team = min(max(team, min(layout.team_for(row_chunks, 1), 4)), call.facts.max_group)
    group = max(team, min(128, call.facts.max_group))
    return Tiling(width, -(-row_chunks // team), group, team), ragged
