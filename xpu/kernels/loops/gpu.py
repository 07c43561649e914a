"""How a GPU takes each loop: in chunks of up to 16 bytes, and with a team of threads to a row."""

import math
from collections.abc import Collection
from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two
from xpu.core.iteration import Operands
from xpu.core.view import View
from xpu.kernels.loops import layout, teams
from xpu.kernels.loops.layout import (
    INPUT,
    REDUCED,
    RESULT,
    TABLE,
    Body,
    Loop,
    Mode,
    mode_along,
    stepped_modes,
    without_last_axis,
)
from xpu.reference.scans import BLOCK
from xpu.runtime import dispatch
from xpu.runtime.program import Builder

VECTOR_BYTES = 16  # the widest access that a thread has

_CACHE_LINE = 64
_HELD_CHUNKS = 8  # for a thread, at 4 registers each
_HELD_FLOATS = 32
_MANY_ROWS = 8192  # From here on, a product's result may not fit L2.
_MANY_FLOAT_ROWS = 2048  # The same for a decoder's rows, which are longer and in float32.
# Such rows of float32 are up to a third faster with half as many floats for each thread.
_HIDDEN_SIZES = range(2049, 4097)
_MAX_HEAVY_LENGTH = 4096
_NARROW_WIDTH = 2
_STRIDED_PER_THREAD = 32
_SCAN_GROUP = 256
_ROWS_PER_UNIT = 64  # From here on, a thread for each row keeps a GPU busy.
_VECTOR_MODES = (Mode.DENSE, Mode.ADJACENT)  # In these, a chunk is one access.


class Tiling(NamedTuple):
    width: int = 1  # neighbouring elements in a chunk
    chunks: int = 1  # chunks that a thread has in flight
    group: int = 1  # threads in a work-group
    team: int = 1  # threads that share a row

    @property
    def group_elements(self) -> int:
        return self.width * self.chunks * self.group


def _launch(
    builder: Builder,
    body: Body,
    loop: Loop,
    operands: Operands,
    modes: list[Mode],
    tiling: Tiling,
    *,
    per_group: int | None = None,
    groups_per_row: int = 1,
) -> None:
    """A group takes `per_group` elements or columns, or by default a row for each team."""
    per_group = per_group or tiling.group // tiling.team
    groups = cdiv(layout.count_of(loop, operands), per_group) * groups_per_row
    rank = operands[RESULT].ndim - (loop != Loop.MAP)
    max_rank = rank if rank <= 4 else layout.MAX_RANK
    body = body.given(WIDTH=tiling.width, CHUNKS=tiling.chunks, TEAM=tiling.team)
    layout.launch(
        builder, body, loop, operands, modes, groups=groups, block=tiling.group, max_rank=max_rank
    )


def _group(builder: Builder, wanted: int) -> int:
    return min(wanted, builder.info.max_group)


def _width(view: View) -> int:
    """The elements in a full chunk. Those of 8 bytes are narrowed as they are read."""
    return VECTOR_BYTES // min(view.itemsize, 4)


def _share(items: int, divisor: int) -> int:
    """items / divisor, rounded up to a power of two: a team's threads, or a thread's chunks."""
    return next_power_of_two(cdiv(items, divisor))


def _rows_start_aligned(view: View, width: int) -> bool:
    return view.narrowed(view.ndim - 1, 0, 1).is_aligned(width * view.itemsize)


def _mode(view: View, width: int, step: int = 0) -> Mode:
    """How chunks of `width` lie in a view. They are also taken at multiples of `step` from it."""
    if view.constant is not None:
        return Mode.CONSTANT
    alignment = min(width * view.itemsize, VECTOR_BYTES)
    aligned = view.address % alignment == 0 and step % alignment == 0
    if aligned and view.is_contiguous:
        return Mode.DENSE
    if width == 1:
        return Mode.STEPPED
    if not any(view.strides):
        return Mode.REPEATED
    if view.ndim > 1 and view.shape[-1] % width:
        return Mode.SCATTERED
    mode = mode_along(view)
    if mode == Mode.ADJACENT and not (aligned and _rows_start_aligned(view, width)):
        return Mode.STEPPED
    return mode


def _column_mode(view: View, width: int) -> Mode:
    """How chunks of `width` neighbouring columns lie in a view."""
    return _mode(without_last_axis(view), width, view.strides[-1])


def map_elements(builder: Builder, body: Body, operands: Operands) -> None:
    """In a chunk, the wider of the result and the main input fills one access, or two."""
    result, source = operands[RESULT], operands[INPUT]
    group = _group(builder, 128)
    table_stride = body.table_axis.stride if body.table_axis else 0

    def modes_at(width: int) -> list[Mode]:
        modes = [
            _mode(view, width, table_stride if k == TABLE else 0) for k, view in enumerate(operands)
        ]
        return layout.with_table(body, modes)

    width = VECTOR_BYTES // min(max(result.itemsize, source.itemsize), 4)
    modes = modes_at(width)
    scattered = Mode.SCATTERED in modes
    # Narrowing makes stores short. Longer ones pay most where the source is read across its rows.
    max_width = VECTOR_BYTES // result.itemsize
    wider = max_width if abs(source.strides[-1]) > _CACHE_LINE else min(2 * width, max_width)
    if modes[RESULT] not in _VECTOR_MODES or (scattered and result.ndim > 4):
        tiling = Tiling(1, 8, group)  # Single elements at least keep a warp's stores coalesced.
        modes = modes_at(1)
    elif wider > width and modes_at(wider) == modes:
        tiling = Tiling(wider, 2 if scattered else 1, group)
    else:
        is_long = body.heavy and source.itemsize == 2 and result.size >= 1 << 22
        tiling = Tiling(width, 4 if is_long else 2, group)
    _launch(builder, body, Loop.MAP, operands, modes, tiling, per_group=tiling.group_elements)


def map_tuples(builder: Builder, body: Body, operands: Operands, runs: list[View]) -> None:
    """Neighbouring threads that read 64 bytes apart reach two thirds of the memory's speed."""
    packed = all(view.is_contiguous and view.address % VECTOR_BYTES == 0 for view in runs)
    tuple_bytes = operands[RESULT].shape[-1] * max(operands[k].itemsize for k in REDUCED)
    group = _group(builder, 128)
    tiling = Tiling(width=1, chunks=4, group=group)
    if packed:
        tiling = Tiling(width=4 if tuple_bytes < 16 else 2, chunks=1, group=group)
    modes = [Mode.ADJACENT if view.constant is None else Mode.CONSTANT for view in operands]
    body = body.given(PACKED=int(packed))
    _launch(builder, body, Loop.ROWS, operands, modes, tiling, per_group=tiling.group_elements)


def map_columns(builder: Builder, body: Body, operands: Operands, large: Collection[str]) -> None:
    for width in _width(operands[INPUT]), 1:
        modes = [_column_mode(view, width) for view in operands]
        has_vectors = all(modes[body.operands.index(name)] in _VECTOR_MODES for name in large)
        if operands[RESULT].shape[-2] % width == 0 and has_vectors:
            break
    tiling = Tiling(width, 1, _group(builder, 128))
    _launch(builder, body, Loop.COLUMNS, operands, modes, tiling, per_group=tiling.group * width)


def fold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length = operands[RESULT].shape[-1]
    group, width = _group(builder, 256), _width(operands[INPUT])
    if length % width and length < 8 * width:
        width = 4  # In a short row, wide chunks would leave most elements to be read singly.
    if length < width or {mode_along(operands[k]) for k in REDUCED} - {
        Mode.ADJACENT,
        Mode.CONSTANT,
    }:
        width = 1
    per_thread = 4 * width if width > 1 else 8
    team = min(_share(min(length, 8 * group * width), per_thread), group)
    tiling = Tiling(width, 2 if length > width else 1, group, team)
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), tiling)


def fold_columns(builder: Builder, body: Body, operands: Operands) -> None:
    columns = layout.count_of(Loop.COLUMNS, operands)
    modes = stepped_modes(operands)
    for width in _width(operands[INPUT]), 4, 1:
        for k in REDUCED:
            modes[k] = _column_mode(operands[k], width)
        if columns % width == 0 and modes[layout.largest_input(operands)] in _VECTOR_MODES:
            break
    tiling = Tiling(width, 4 if width > 1 else 8, _group(builder, 256))
    _launch(builder, body, Loop.COLUMNS, operands, modes, tiling, per_group=tiling.group * width)


def columns_per_unit(source: View) -> int:
    return min(8192, 1024 * _width(source))


def max_held_length(builder: Builder, source: View, is_adjacent: bool) -> int:
    """Such a row stays in a team's registers."""
    return builder.info.max_group * _HELD_CHUNKS * _width(source) if is_adjacent else 128


def hold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    large = operands[RESULT], operands[INPUT]
    length = int(operands[RESULT].shape[-1])
    group, width = _group(builder, 128), _width(operands[INPUT])
    is_adjacent = all(mode_along(view) == Mode.ADJACENT for view in large)
    # A ragged row starts or ends inside a chunk.
    ragged = bool(length % width) or not all(_rows_start_aligned(view, width) for view in large)
    if not is_adjacent or (ragged and length < 4 * width):
        team = _share(length, _STRIDED_PER_THREAD)
        tiling = Tiling(1, _share(length, team), group, team)
        ragged = False
    else:
        chunks = cdiv(length + (width - 1) * ragged, width)
        team = _group(builder, _team_to_hold(chunks, ragged))
        tiling = Tiling(width, cdiv(chunks, team), max(team, group), team)
    body = body.given(RAGGED=int(ragged))
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), tiling)


def _team_to_hold(chunks: int, ragged: bool) -> int:
    team = _share(chunks, 4)
    if ragged:
        # The ends of a row hold up its whole team, so they should be a small part of its work.
        team = max(_share(chunks, 16), min(team, 32))
    elif team > 256:
        # Several groups must fit a multiprocessor, so that one loads while another merges.
        team = _share(chunks, _HELD_CHUNKS)
    # Fewer than four neighbours would use only part of each sector that they fetch.
    return max(team, min(next_power_of_two(chunks), 4))


def pass_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length = int(max(view.shape[-1] for view in operands))
    width = _width(operands[INPUT])
    if not dispatch.has_lanes(builder.device.backend):
        width = 8
    elif _row_mode(operands[INPUT], width) != Mode.ADJACENT:
        width = _NARROW_WIDTH  # Narrow chunks keep a warp's accesses coalesced.
    modes = [_row_mode(view, width) for view in operands]
    is_stepped = Mode.STEPPED in modes  # Single elements take registers for their addresses.
    max_floats = _HELD_FLOATS // 2 if is_stepped else _HELD_FLOATS
    num_rows = layout.count_of(Loop.ROWS, operands)
    if body.padded and "wgmma" in builder.device.features:
        has_floats = operands[INPUT].dtype == "float32"
        if body.light and has_floats and length in _HIDDEN_SIZES and num_rows > teams.FEW_ROWS:
            max_floats = _HELD_FLOATS // 2
        if num_rows >= (_MANY_FLOAT_ROWS if has_floats else _MANY_ROWS):
            operands = [_last_row_first(view) for view in operands]
            if body.heavy and not is_stepped and length <= _MAX_HEAVY_LENGTH:
                width, max_floats = _heavy_share(operands, length, width, modes)
    rows = teams.Rows(
        num_rows=num_rows,
        length=length,
        width=width,
        max_floats=max_floats,
        rotates=body.padded is not None,
        sums=body.sums_rows,
        has_one_input=len(operands) - len(body.written_positions) == 1,
    )
    team = teams.choose(builder, rows)
    tile = team.cluster * team.size * team.chunks * width

    # Decoding float16 takes a few more registers than three groups leave, so only bfloat16 does.
    can_stay_packed = body.rereads and operands[INPUT].dtype == "bfloat16" and not is_stepped
    fills_registers = team.size == 256 and team.chunks == 8
    if can_stay_packed and team.cluster > 1 and fills_registers and length <= tile:
        body = body.given(STAYS_PACKED=1)
    body = body.given(
        BAND=team.band,
        CLUSTER=team.cluster,
        LEVELS=(cdiv(length, tile) - 1).bit_length(),
        FULL=int(all(view.shape[-1] == tile for view in operands)),
        RAGGED=int(any(view.shape[-1] % width for view in operands)),
    )
    group = max(_group(builder, 128) // team.size, 1) * team.size
    tiling = Tiling(width, team.chunks, group, team.size)
    _launch(builder, body, Loop.ROWS, operands, modes, tiling, groups_per_row=team.cluster)


def _last_row_first(view: View) -> View:
    """L2 still has the last rows that a product wrote, and the next product starts at the first."""
    if view.constant is not None:
        return view
    step, *others = view.strides
    return view.relaid(view.shape, (-step, *others), (view.shape[0] - 1) * step)


def _heavy_share(operands: Operands, length: int, width: int, modes: list[Mode]) -> tuple[int, int]:
    """A chunk's width and a thread's most floats, for rows that are bound by their arithmetic.

    Chunks of 16 save the rotation a shuffle, if three for each thread fill whole warps. Otherwise
    up to 9 chunks of 8 leave few threads idle.
    """
    if length % (3 * 16 * 32) == 0 and modes == [_row_mode(view, 16) for view in operands]:
        return 16, 3 * 16
    return width, 9 * width


def _row_mode(view: View, width: int) -> Mode:
    """A row counts as adjacent only if it consists of whole, aligned chunks."""
    mode = mode_along(view)
    if mode == Mode.ADJACENT and (view.shape[-1] % width or not _rows_start_aligned(view, width)):
        return Mode.STEPPED
    return mode


def max_sum_length(builder: Builder, operands: Operands) -> int:
    """A row that lies across memory goes to one thread, whose neighbours take the next rows."""
    source = operands[layout.largest_input(operands)]
    return 16 * _group(builder, 256) if mode_along(source) == Mode.ADJACENT else _STRIDED_PER_THREAD


def sum_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length, group = operands[RESULT].shape[-1], _group(builder, 256)
    inputs = operands[INPUT:]
    width = min(_width(view) for view in inputs if view.constant is None)
    if length % width or any(_row_mode(view, width) == Mode.STEPPED for view in inputs):
        width = 1
    is_serial = max_sum_length(builder, operands) == _STRIDED_PER_THREAD
    team = 1 if is_serial else min(_share(length, 4 * width), group)
    tiling = Tiling(width, _share(length, team * width), group, team)
    _launch(builder, body, Loop.ROWS, operands, [mode_along(view) for view in operands], tiling)


def each_row(builder: Builder, body: Body, operands: Operands) -> None:
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), Tiling(group=32))


def scan_rows(builder: Builder, body: Body, operands: Operands, lies_across: bool) -> None:
    length, max_group = operands[RESULT].shape[-1], builder.info.max_group
    modes = stepped_modes(operands)
    if max_group < _SCAN_GROUP or (lies_across and _suits_serial_scan(builder, operands)):
        tiling = Tiling(chunks=16, group=_group(builder, 64))
        _launch(builder, body.given(ALONG=0), Loop.ROWS, operands, modes, tiling)
        return
    # A thread gets two chunks, and more only once a team is a whole band, or a whole group.
    width = VECTOR_BYTES // max(operands[INPUT].itemsize, 4)
    chunks = _share(min(length, BLOCK), width)
    team = min(max(chunks // 8, min(chunks // 2, 32), 1), max_group)
    tiling = Tiling(width, chunks // team, max(team, _SCAN_GROUP), team)
    aligned = all(
        mode_along(view) == Mode.ADJACENT and _rows_start_aligned(view, width)
        for view in (operands[RESULT], operands[INPUT])
        if view.constant is None
    )
    body = body._replace(file="ops/cumsum/teams.c").given(ALIGNED=int(aligned))
    _launch(builder, body, Loop.ROWS, operands, modes, tiling, groups_per_row=cdiv(length, BLOCK))


def _suits_serial_scan(builder: Builder, operands: Operands) -> bool:
    """Whether the rows are so short, or so many, that one thread can take each."""
    *rows, length = operands[RESULT].shape
    if length > BLOCK:
        return False
    return length <= 8 or math.prod(rows) >= builder.info.units * _ROWS_PER_UNIT


def has_float64(builder: Builder) -> bool:
    return "fp64" in builder.device.features
