"""How a GPU takes each loop: in chunks of up to 16 bytes, and a team of threads to a row."""

import math
from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two
from xpu.core.iteration import Operands
from xpu.core.view import View
from xpu.kernels.loops import layout, teams
from xpu.kernels.loops.layout import Body, Loop, Mode, mode_along, stepped_modes
from xpu.reference.scans import BLOCK
from xpu.runtime import dispatch
from xpu.runtime.program import Builder

VECTOR_BYTES = 16  # the widest access that a thread has

_CACHE_LINE = 64
_HELD_CHUNKS = 8  # for a thread, at 4 registers each
_HELD_FLOATS = 32
_NARROW = 2
_STRIDED_PER_THREAD = 32
_SCAN_GROUP = 256
_ROWS_PER_UNIT = 64  # From here on, a thread for each row keeps a GPU busy.
_WHOLE = (Mode.DENSE, Mode.ADJACENT)


class Tiling(NamedTuple):
    width: int = 1  # neighbouring elements in a chunk
    chunks: int = 1  # chunks that a thread has in flight
    group: int = 1  # threads in a work-group
    team: int = 1  # threads that share a row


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
    groups = cdiv(layout.count_of(loop, operands), per_group or tiling.group // tiling.team)
    rank = operands[0].ndim - (loop != Loop.MAP)
    body = body.given(WIDTH=tiling.width, CHUNKS=tiling.chunks, TEAM=tiling.team)
    sizes = {"block": tiling.group, "capacity": rank if rank <= 4 else layout.MAX_RANK}
    layout.launch(builder, body, loop, operands, modes, groups=groups * groups_per_row, **sizes)


def _group(builder: Builder, wanted: int) -> int:
    return min(wanted, builder.info.max_group)


def _width(view: View) -> int:
    return VECTOR_BYTES // min(view.itemsize, 4)


def _team_for(items: int, per_thread: int) -> int:
    return next_power_of_two(cdiv(items, per_thread))


def _starts_align(view: View, width: int) -> bool:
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
    return (
        Mode.STEPPED
        if mode == Mode.ADJACENT and not (aligned and _starts_align(view, width))
        else mode
    )


def map_elements(builder: Builder, body: Body, operands: Operands) -> None:
    """Chunks in which the widest of the streamed operands fills one access, or two."""
    (result, source), group = operands[:2], _group(builder, 128)
    width = VECTOR_BYTES // min(max(result.itemsize, source.itemsize), 4)

    def modes(width: int) -> list[Mode]:
        step = body.table.stride if body.table else 0
        found = [_mode(view, width, step * (k == 1)) for k, view in enumerate(operands)]
        return layout.with_table(body, operands, found)

    usual = modes(width)
    scattered = Mode.SCATTERED in usual
    # Narrowing makes stores short. Longer ones pay most where the source is read across its rows.
    widest = VECTOR_BYTES // result.itemsize
    wider = widest if abs(source.strides[-1]) > _CACHE_LINE else min(2 * width, widest)
    if usual[0] not in _WHOLE or (scattered and result.ndim > 4):
        tiling = Tiling(1, 8, group)  # Single elements at least keep a warp's stores together.
    elif wider > width and modes(wider) == usual:
        tiling = Tiling(wider, 2 if scattered else 1, group)
    else:
        is_long = body.heavy and source.itemsize == 2 and result.size >= 1 << 22
        tiling = Tiling(width, 4 if is_long else 2, group)
    each = math.prod(tiling[:3])
    _launch(builder, body, Loop.MAP, operands, modes(tiling.width), tiling, per_group=each)


def map_tuples(builder: Builder, body: Body, operands: Operands, runs: list[View]) -> None:
    """Neighbouring threads that read 64 bytes apart reach two thirds of the memory's speed."""
    packed = all(view.is_contiguous and view.address % VECTOR_BYTES == 0 for view in runs)
    size = operands[0].shape[-1] * max(view.itemsize for view in operands[1:3])
    tiling = Tiling(*((4 if size < 16 else 2, 1) if packed else (1, 4)), _group(builder, 128))
    modes = [Mode.ADJACENT if view.constant is None else Mode.CONSTANT for view in operands]
    body, each = body.given(PACKED=int(packed)), math.prod(tiling[:3])
    _launch(builder, body, Loop.ROWS, operands, modes, tiling, per_group=each)


def map_columns(builder: Builder, body: Body, operands: Operands) -> None:
    tops = [view.permuted(range(view.ndim - 1)) for view in operands]
    for width in (_width(operands[1]), 1):
        modes = [
            _mode(top, width, view.strides[-1]) for top, view in zip(tops, operands, strict=True)
        ]
        if tops[0].shape[-1] % width == 0 and all(mode in _WHOLE for mode in modes[:4]):
            break
    tiling = Tiling(width, 1, _group(builder, 128))
    _launch(builder, body, Loop.COLUMNS, operands, modes, tiling, per_group=tiling.group * width)


def fold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length, group, width = operands[0].shape[-1], _group(builder, 256), _width(operands[1])
    if length % width and length < 8 * width:
        width = 4  # In a short row, wide chunks would leave most elements to be read singly.
    if length < width or {*map(mode_along, operands[1:3])} - {Mode.ADJACENT, Mode.CONSTANT}:
        width = 1
    team = _team_for(min(length, 8 * group * width), 4 * width if width > 1 else 8)
    tiling = Tiling(width, 2 if length > width else 1, group, min(team, group))
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), tiling)


def fold_columns(builder: Builder, body: Body, operands: Operands) -> None:
    tops = [view.permuted(range(view.ndim - 1)) for view in operands]
    modes = stepped_modes(operands)
    for width in (_width(operands[1]), 4, 1):
        modes[1:3] = (_mode(tops[k], width, operands[k].strides[-1]) for k in (1, 2))
        if tops[0].size % width == 0 and modes[layout.largest_input(operands)] in _WHOLE:
            break
    tiling = Tiling(width, 4 if width > 1 else 8, _group(builder, 256))
    _launch(builder, body, Loop.COLUMNS, operands, modes, tiling, per_group=tiling.group * width)


def columns_per_unit(source: View) -> int:
    return min(8192, 1024 * _width(source))


def longest_held_row(builder: Builder, source: View, is_adjacent: bool) -> int:
    """It stays in a team's registers."""
    return builder.info.max_group * _HELD_CHUNKS * _width(source) if is_adjacent else 128


def hold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length, width, group = int(operands[0].shape[-1]), _width(operands[1]), _group(builder, 128)
    is_adjacent = all(mode_along(view) == Mode.ADJACENT for view in operands[:2])
    # A ragged row starts or ends inside a chunk.
    ragged = bool(length % width) or not all(_starts_align(view, width) for view in operands[:2])
    if not is_adjacent or (ragged and length < 4 * width):
        team = _team_for(length, _STRIDED_PER_THREAD)
        tiling, ragged = Tiling(1, _team_for(length, team), group, team), False
    else:
        chunks = cdiv(length + (width - 1) * ragged, width)
        team = _team_for(chunks, 4)
        if (
            ragged
        ):  # The ends of a row hold up its whole team, so they should be a small part of it.
            team = max(_team_for(chunks, 16), min(team, 32))
        elif team > 256:  # Several groups must fit a multiprocessor, to load while another merges.
            team = _team_for(chunks, _HELD_CHUNKS)
        # Fewer than four neighbours would use only part of each sector that they fetch.
        team = _group(builder, max(team, min(_team_for(chunks, 1), 4)))
        tiling = Tiling(width, cdiv(chunks, team), max(team, group), team)
    body = body.given(RAGGED=int(ragged))
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), tiling)


def pass_rows(builder: Builder, body: Body, operands: Operands) -> None:
    def modes(width: int) -> list[Mode]:
        return [
            Mode.STEPPED if mode == Mode.ADJACENT and not _has_whole_chunks(view, width) else mode
            for mode, view in zip(map(mode_along, operands), operands, strict=True)
        ]

    width, length = _width(operands[1]), int(max(view.shape[-1] for view in operands))
    if not dispatch.has_lanes(builder.device.backend):
        width = 8
    elif modes(width)[1] != Mode.ADJACENT:  # Narrow chunks keep a warp's accesses together.
        width = _NARROW
    # Single elements take registers for their addresses.
    held = _HELD_FLOATS // 2 if Mode.STEPPED in modes(width) else _HELD_FLOATS
    count, rotates = layout.count_of(Loop.ROWS, operands), "PADDED" in body.defines
    sums = not rotates or bool(body.defines.get("NORMS"))
    team = teams.choose(
        builder, teams.Rows(count, length, width, held, rotates, sums, len(operands) == 2)
    )
    span = team.cluster * team.size * team.chunks * width
    # Decoding float16 takes a few more registers than three groups leave.
    has_halves = operands[1].dtype == "bfloat16" and Mode.STEPPED not in modes(width)
    if body.rereads and has_halves and team.cluster > 1 and team[:2] == (256, 8) and length <= span:
        body = body.given(STAYS_PACKED=1)
    body = body.given(
        BAND=team.band,
        CLUSTER=team.cluster,
        LEVELS=(cdiv(length, span) - 1).bit_length(),
        FULL=int(all(view.shape[-1] == span for view in operands)),
        RAGGED=int(any(view.shape[-1] % width for view in operands)),
    )
    tiling = Tiling(
        width, team.chunks, max(_group(builder, 128) // team.size, 1) * team.size, team.size
    )
    _launch(builder, body, Loop.ROWS, operands, modes(width), tiling, groups_per_row=team.cluster)


def _has_whole_chunks(view: View, width: int) -> bool:
    return view.shape[-1] % width == 0 and _starts_align(view, width)


def longest_sum(builder: Builder, operands: Operands) -> int:
    """A row that lies across memory goes to one thread, whose neighbours take the next rows."""
    source = operands[layout.largest_input(operands)]
    return 16 * _group(builder, 256) if mode_along(source) == Mode.ADJACENT else _STRIDED_PER_THREAD


def sum_rows(builder: Builder, body: Body, operands: Operands) -> None:
    length, group = operands[0].shape[-1], _group(builder, 256)
    modes = [*map(mode_along, operands)]
    width = min(_width(view) for view in operands[1:] if view.constant is None)
    is_regular = all(
        mode != Mode.STEPPED and (mode != Mode.ADJACENT or _starts_align(view, width))
        for mode, view in zip(modes[1:], operands[1:], strict=True)
    )
    width = width if is_regular and length % width == 0 else 1
    is_serial = longest_sum(builder, operands) == _STRIDED_PER_THREAD
    team = 1 if is_serial else min(_team_for(length, 4 * width), group)
    tiling = Tiling(width, _team_for(length, team * width), group, team)
    _launch(builder, body, Loop.ROWS, operands, modes, tiling)


def each_row(builder: Builder, body: Body, operands: Operands) -> None:
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands), Tiling(group=32))


def scan_rows(builder: Builder, body: Body, operands: Operands, lies_across: bool) -> None:
    *rows, length = operands[0].shape
    modes, most = stepped_modes(operands), builder.info.max_group
    if most < _SCAN_GROUP or (
        lies_across
        and length <= BLOCK
        and (length <= 8 or math.prod(rows) >= builder.info.units * _ROWS_PER_UNIT)
    ):
        tiling = Tiling(chunks=16, group=_group(builder, 64))
        _launch(builder, body.given(ALONG=0), Loop.ROWS, operands, modes, tiling)
        return
    # Two chunks to a thread, and more only once a team is a whole band, or a whole group.
    width = VECTOR_BYTES // max(operands[1].itemsize, 4)
    chunks = _team_for(min(length, BLOCK), width)
    team = min(max(chunks // 8, min(chunks // 2, 32), 1), most)
    tiling = Tiling(width, chunks // team, max(team, _SCAN_GROUP), team)
    aligned = all(
        mode_along(view) == Mode.ADJACENT and _starts_align(view, width)
        for view in operands[:2]
        if view.constant is None
    )
    body = body._replace(file="ops/cumsum/teams.c").given(ALIGNED=int(aligned))
    _launch(builder, body, Loop.ROWS, operands, modes, tiling, groups_per_row=cdiv(length, BLOCK))


def has_float64(builder: Builder) -> bool:
    return "fp64" in builder.device.features
