"""How a CPU takes each loop: a few tasks for each core, which run plain loops in vector code."""

from xpu.core.integers import cdiv, round_up
from xpu.core.iteration import Operands
from xpu.core.view import View
from xpu.kernels.loops import layout
from xpu.kernels.loops.layout import Body, Loop, Mode, mode_along, stepped_modes
from xpu.runtime.program import Builder

_TASKS_PER_CORE = 8
_SMALLEST_TASK = 1 << 16  # elements; less is not worth waking a core for
STREAMED = 1 << 23  # elements, from which a result is written past the caches
_CACHE_LINE = 64
_SPAN = 1 << 18  # floats of a row on the stack
_SHORT_SPAN = 1 << 11  # which leaves the caches to a long row that is read where it lies
_PACK = 16  # elements in a scan's vector


def _launch(
    builder: Builder,
    body: Body,
    loop: Loop,
    operands: Operands,
    modes: list[Mode],
    granule: int = 1,
) -> None:
    """Each task is a multiple of `granule` long."""
    count = layout.count_of(loop, operands)
    smallest = _SMALLEST_TASK // 4 if body.heavy else _SMALLEST_TASK
    tasks = max(min(builder.info.units * _TASKS_PER_CORE, operands[0].size // smallest), 1)
    batch = round_up(cdiv(count, tasks), granule)
    sizes = {"groups": cdiv(count, batch), "block": 1, "capacity": layout.MAX_RANK, "batch": batch}
    layout.launch(builder, body, loop, operands, modes, **sizes)


def map_elements(builder: Builder, body: Body, operands: Operands) -> None:
    modes = layout.with_table(body, operands, [*map(mode_along, operands)])
    result = operands[0]
    streams = result.size >= STREAMED and modes[0] == Mode.ADJACENT and result.is_contiguous
    _launch(builder, body.given(STREAMS=int(streams)), Loop.MAP, operands, modes, _CACHE_LINE)


def map_tuples(builder: Builder, body: Body, operands: Operands, runs: list[View]) -> None:
    packed = all(view.is_contiguous for view in runs)
    modes = [Mode.ADJACENT if view.constant is None else Mode.CONSTANT for view in operands]
    _launch(builder, body.given(PACKED=int(packed)), Loop.ROWS, operands, modes, _CACHE_LINE)


def map_columns(builder: Builder, body: Body, operands: Operands) -> None:
    modes = [mode_along(view, -2) for view in operands]
    _launch(builder, body, Loop.COLUMNS, operands, modes, _CACHE_LINE)


def fold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    modes = stepped_modes(operands)
    modes[1:3] = map(mode_along, operands[1:3])
    _launch(builder, body, Loop.ROWS, operands, modes)


def fold_columns(builder: Builder, body: Body, operands: Operands) -> None:
    modes = stepped_modes(operands)
    for k in (1, 2):
        top = operands[k].permuted(range(operands[k].ndim - 1))
        modes[k] = Mode.DENSE if top.constant is None and top.is_contiguous else mode_along(top)
    _launch(builder, body, Loop.COLUMNS, operands, modes, 256)


def columns_per_unit(source: View) -> int:
    return 8192


def longest_held_row(builder: Builder, source: View, is_adjacent: bool) -> int:
    """Its second reading comes from the cache."""
    return 1 << 16 if is_adjacent else 16


def hold_rows(builder: Builder, body: Body, operands: Operands) -> None:
    modes = stepped_modes(operands)
    modes[:2] = map(mode_along, operands[:2])
    _launch(builder, body, Loop.ROWS, operands, modes)


def pass_rows(builder: Builder, body: Body, operands: Operands) -> None:
    modes = [*map(mode_along, operands)]
    length = int(max(view.shape[-1] for view in operands))
    block = 64 if length > 48 or "PADDED" in body.defines else 16
    is_plain = operands[1].dtype == "float32" and modes[1] == Mode.ADJACENT
    span = _SHORT_SPAN if body.rereads and is_plain and length > 2 * _SHORT_SPAN else _SPAN
    body = body.given(SPAN=span, BLOCK=block, LEVELS=(cdiv(length, span) - 1).bit_length())
    _launch(builder, body._replace(heavy=True), Loop.ROWS, operands, modes)


def longest_sum(builder: Builder, operands: Operands) -> int:
    return 1024


def sum_rows(builder: Builder, body: Body, operands: Operands) -> None:
    body = body.given(LONGEST=longest_sum(builder, operands))
    _launch(builder, body, Loop.ROWS, operands, [*map(mode_along, operands)])


def each_row(builder: Builder, body: Body, operands: Operands) -> None:
    _launch(builder, body, Loop.ROWS, operands, stepped_modes(operands))


def scan_rows(builder: Builder, body: Body, operands: Operands, lies_across: bool) -> None:
    *rows, length = operands[0].shape
    along = length >= _PACK and not (lies_across and rows[-1] >= 4)
    modes = [mode_along(view, -1 if along else -2) for view in operands]
    body = body.given(ALONG=int(along), CHUNKS=1 if along and length < 4 * _PACK else 4)
    _launch(builder, body, Loop.ROWS, operands, modes, 1 if along else _PACK)


def has_float64(builder: Builder) -> bool:
    return True
