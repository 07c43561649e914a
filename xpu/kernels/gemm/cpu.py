"""Plans a gemm on a CPU: kernels_src/gemm/cpu/gemv.c for a few rows, and else panels.c."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xpu.backends.cpu import targets
from xpu.core.integers import cdiv, round_up
from xpu.core.symbols import apply
from xpu.core.view import View
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import BATCH, GEMV_ROWS, A, B, Gemm, K, M
from xpu.kernels.loops.elementwise import copy
from xpu.runtime.program import Builder

_PANEL = 64  # columns
_TILE_M = 6
_PACKED_BYTES = 512 << 10  # for each thread: half of a small L2
_MIN_TASK_MACS = 1 << 22  # Fewer multiply-adds are not worth waking a core for.
_MIN_TASK_WEIGHT_BYTES = 32 << 10
_TASKS_PER_CORE = 8
_LAG = 0.3  # Cores end about so much of a task apart.

# With AMX. See kernels_src/gemm/cpu/amx_bands.h.
_BAND = 32  # rows
_MAX_AMX_PANELS = 8
_AMX_PACKED_BYTES = 1 << 20  # half of L2
_FETCH_COST = 100  # Fetching a line takes as long as multiplying it by so many others.

RUNS: tuple[int, ...] = (_PANEL,)


class _Tasks(NamedTuple):
    """How a gemm is cut."""

    panels: int  # in each task
    max_panels: int  # the largest that `panels` is for any M
    row_tasks: int


def reads_in_place(operand: int, lines: View) -> bool:
    """K must be contiguous. For b, which is packed anyway, N will do instead."""
    return lines.strides[2] == 1 or lines.shape[2] == 1 or (operand == B and lines.strides[1] == 1)


def repacked(builder: Builder, operands: Sequence[View]) -> Sequence[View]:
    copies = [builder.temporary(source.shape, source.dtype) for source in operands]
    for target, source in zip(copies, operands, strict=True):
        copy(builder, target, source)
    return copies


def launch(builder: Builder, gemm: Gemm) -> None:
    batches, m, n, k = gemm.tiled_shape
    threads = builder.info.units
    is_n_major = gemm.views[B].strides[K] != 1 and k > 1 and not gemm.packed
    useful_tasks = batches * round_up(m, GEMV_ROWS) * gemm.visited_columns * k // _MIN_TASK_MACS
    if m <= GEMV_ROWS and not (is_n_major or gemm.packed or gemm.grouping):
        max_tasks = apply(min, threads * _TASKS_PER_CORE, gemm.tile_count(GEMV_ROWS, _PANEL))
        groups = apply(_clamped, useful_tasks, max_tasks)
        launch_kernel(builder, "cpu/gemv.c", gemm, {}, groups=groups, block=1)
        return

    if gemm.packed:  # A model's weights come from memory, which one core reads slowly.
        useful_tasks = apply(max, useful_tasks, batches * n * k // _MIN_TASK_WEIGHT_BYTES)

    if gemm.grouping:  # A group takes a run of tasks.
        useful_tasks = min(useful_tasks, 2 * threads * _TASKS_PER_CORE)
    cores = apply(_clamped, useful_tasks, threads)
    has_amx = targets.BY_NAME[builder.variant.isa].has_tile_registers
    if has_amx and m > GEMV_ROWS and not gemm.grouping:
        tasks = _amx_tasks(gemm, cores)
    else:
        tasks = _vector_tasks(gemm, threads, cores)
    column_tasks = batches * apply(cdiv, n, tasks.panels * _PANEL)

    # Each thread has a workspace for a band, or for a tile's rows in 16 bits, and for its panels.
    in_place = _is_read_in_place(builder, gemm)
    workspace_lines = _BAND if has_amx else 2 * _TILE_M
    if not in_place:
        workspace_lines += tasks.max_panels * _PANEL
    launch_kernel(
        builder,
        "cpu/panels.c",
        gemm,
        {"N_MAJOR": int(is_n_major), "IN_PLACE": int(in_place)},
        groups=apply(_clamped, useful_tasks, column_tasks * tasks.row_tasks),
        block=1,
        workspace=builder.temporary((threads, workspace_lines, round_up(k, 64)), "uint8"),
        row_tasks=tasks.row_tasks,
        panels=tasks.panels,
    )


def _vector_tasks(gemm: Gemm, threads: int, cores: int) -> _Tasks:
    """A task takes 1, 2 or 4 panels: as many as fit L2, and leave two tasks for each thread."""
    batches, m, n, k = gemm.tiled_shape
    padded_k = round_up(k, 64)
    max_panels = min(_PACKED_BYTES // padded_k, batches * n // (2 * threads)) // _PANEL
    if gemm.grouping:  # L2 holds the next task's panels too.
        max_panels = min(max_panels, _PACKED_BYTES // 2 // padded_k // _PANEL)
    panels = next((count for count in (4, 2) if max_panels >= count), 1)
    if gemm.grouping:
        return _Tasks(panels, panels, row_tasks=1)
    column_tasks = batches * cdiv(n, panels * _PANEL)
    return _Tasks(panels, panels, apply(_row_tasks, column_tasks, m, cores))


def _amx_tasks(gemm: Gemm, cores: int) -> _Tasks:
    batches, m, n, k = gemm.shape
    max_panels = _clamped(_AMX_PACKED_BYTES // round_up(k, 64) // _PANEL, _MAX_AMX_PANELS)
    sizes = batches, cdiv(m, _BAND), cdiv(n, _PANEL), max_panels, cores
    panels = apply(lambda *sizes: _best_amx_tasks(*sizes).panels, *sizes)
    row_tasks = apply(lambda *sizes: _best_amx_tasks(*sizes).row_tasks, *sizes)
    return _Tasks(panels, max_panels, row_tasks)


@functools.lru_cache(maxsize=1024)
def _best_amx_tasks(batches: int, bands: int, panels: int, max_panels: int, cores: int) -> _Tasks:
    """Fetching operands takes about as long as multiplying them, so square tasks do best."""

    def cost(tasks: _Tasks) -> float:
        rows, columns = cdiv(bands, tasks.row_tasks) * _BAND, tasks.panels * _PANEL
        rounds = cdiv(batches * cdiv(panels, tasks.panels) * tasks.row_tasks, cores)
        return (rounds + _LAG) * (rows * columns + _FETCH_COST * (rows + columns))

    widths, cuts = range(1, min(panels, max_panels) + 1), range(1, min(bands, 2 * cores) + 1)
    choices = (_Tasks(width, max_panels, cut) for width, cut in itertools.product(widths, cuts))
    return min(choices, key=cost)


def _is_read_in_place(builder: Builder, gemm: Gemm) -> bool:
    """Whether b needs no packing. Expanding nibbles usually pays for many rows."""
    if gemm.packed is None:
        return False
    if gemm.packed.layout == "PANELS":
        return True
    if targets.BY_NAME[builder.variant.isa].prefers_nibbles and gemm.views[A].dtype == "int8":
        return True
    if gemm.grouping:  # What counts is how many rows an expert has on average.
        return gemm.shape[M] <= _TILE_M * gemm.shape[BATCH]
    return gemm.shape[M] <= _TILE_M


def _clamped(tasks: int, max_tasks: int) -> int:
    return max(min(tasks, max_tasks), 1)


@functools.lru_cache(maxsize=1024)
def _row_tasks(column_tasks: int, m: int, cores: int) -> int:
    """Into how many tasks M is best cut."""

    def cost(row_tasks: int) -> float:
        # Packing takes about as long as 32 rows do.
        return (cdiv(column_tasks * row_tasks, cores) + _LAG) * (cdiv(m, row_tasks) + 32)

    if cores == 1:
        return 1
    return min(range(1, 2 * cores + 1), key=cost)


def top_k_kernel(builder: Builder, candidates: int) -> tuple[str, int]:
    return "gemm/cpu/top_k.c", 1
