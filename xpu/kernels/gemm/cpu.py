"""Gemms on a CPU: kernels_src/gemm/cpu/gemv.c for a few rows, and else panels.c."""

from collections.abc import Sequence

from xpu.core.integers import cdiv, round_up
from xpu.core.symbols import apply
from xpu.core.view import View
from xpu.kernels.gemm import problem
from xpu.kernels.gemm.problem import GEMV_ROWS, B, Gemm, K
from xpu.kernels.gemm.tiled import tile_count
from xpu.kernels.loops.elementwise import copy
from xpu.runtime.program import Builder

_PANEL = 64
_PACKED_BYTES = 512 << 10  # for each task: half of a small L2
_ROOM_BYTES = 64 << 20  # for all tasks together
_SMALLEST_TASK = 1 << 20  # multiply-adds; fewer are not worth waking a core for
_TASKS_PER_CORE = 4

RUNS: tuple[int, ...] = (_PANEL,)


def reads_in_place(k: int, lines: View) -> bool:
    return lines.strides[2] == 1 or lines.shape[2] == 1 or (k == B and lines.strides[1] == 1)


def repacked(builder: Builder, lines: Sequence[View]) -> Sequence[View]:
    copies = [builder.temporary(each.shape, each.dtype) for each in lines]
    for target, source in zip(copies, lines, strict=True):
        copy(builder, target, source)
    return copies


def launch(builder: Builder, gemm: Gemm) -> None:
    batches, m, n, k = gemm.shape
    defines = {"VNNI": 0, "AVX2": 0, **builder.variant.defines}
    across = gemm.views[B].strides[K] != 1 and k > 1
    worth = max(batches * max(m, GEMV_ROWS) * gemm.visited * k // _SMALLEST_TASK, 1)
    cores = min(builder.info.units, worth)
    tasks = min(cores * _TASKS_PER_CORE, worth, tile_count(gemm, GEMV_ROWS, _PANEL))
    if m <= GEMV_ROWS and not across:
        problem.launch(builder, "cpu/gemv.c", gemm, defines, tasks, 1)
        return

    panel_bytes = _PANEL * round_up(k, 64)
    panels = 2 if 2 * panel_bytes <= _PACKED_BYTES else 1
    blocks = batches * cdiv(n, panels * _PANEL)
    row_tasks = apply(_row_tasks, blocks, m, cores)
    most = max(min(_ROOM_BYTES, builder.block_bytes) // (panels * panel_bytes), 1)
    tasks = min(tasks, blocks * row_tasks, most)
    room = builder.temporary((tasks, panels * panel_bytes), "uint8")
    defines.update(PANELS=panels, ACROSS=int(across))
    problem.launch(
        builder, "cpu/panels.c", gemm, defines, tasks, 1, spare=room, row_tasks=row_tasks
    )


def _row_tasks(blocks: int, m: int, cores: int) -> int:
    """Packing a block takes about as long as 32 rows do."""
    return min(range(1, cores + 1), key=lambda t: cdiv(blocks * t, cores) * (cdiv(m, t) + 32))


def top_k_group(builder: Builder, candidates: int) -> int:
    return 1
