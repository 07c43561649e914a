"""Attention on a CPU: the sizes for kernels_src/attention/cpu."""

from xpu.core.integers import round_up
from xpu.core.iteration import cuts
from xpu.core.symbols import apply
from xpu.kernels.attention.problem import (
    ATTEND_WRITES,
    PACK_WRITES,
    Attention,
    Tile,
    launch,
    max_tasks_per_launch,
)
from xpu.reference.attending import RUN
from xpu.runtime.program import Builder
from xpu.signatures.attention import BLOCK, block_bytes

ALIGNMENT = 1
MERGE_GROUP = 1

_ROWS = 144  # Their sums and codes fit L2, and a short sequence is one task.
_GROUPS_PER_CORE = 32  # Causal tasks differ in length.
_SMALLEST_GROUP = 1 << 20  # multiply-adds; fewer are not worth waking a core for
_QUANTIZING = 32  # An element takes as long as so many multiply-adds.
_PACKING = 256  # The same in a launch of its own, where it comes from another core's cache.


def tile(builder: Builder, problem: Attention) -> Tile:
    threads = builder.info.units
    return Tile(_ROWS, can_fuse=True, min_tasks=4 * threads if threads > 1 else 0)


def paged_tile(builder: Builder, problem: Attention, single_tokens: bool) -> Tile:
    return tile(builder, problem)


def pack(builder: Builder, problem: Attention, num_tasks: int, num_parts: int) -> None:
    tokens = problem.num_tokens if problem.is_paged else problem.num_keys
    macs = problem.batch_size * problem.num_kv_heads * tokens * problem.head_dim * _PACKING
    groups = apply(_num_groups, macs, num_tasks, builder.info.units)
    launch(
        builder,
        "cpu/pack.c",
        problem,
        {},
        groups,
        1,
        written=PACK_WRITES,
        num_parts=num_parts,
        num_tasks=num_tasks,
    )


def attend(builder: Builder, problem: Attention, tile: Tile, num_tasks: int) -> None:
    head_dim, threads = problem.head_dim, builder.info.units
    row_bytes = 9 * head_dim + 2 * round_up(head_dim, 64) + 160
    workspace_bytes = round_up(block_bytes(head_dim) + tile.rows * row_bytes, 64)
    problem = problem.with_views(workspace=builder.temporary((threads, workspace_bytes), "uint8"))
    keys = RUN if problem.views.partials else round_up(problem.keys_seen, BLOCK)
    task_macs = (apply(min, problem.num_rows, tile.rows) + _QUANTIZING) * keys * head_dim
    if problem.is_paged:  # The groups share out however many tasks the schedule has.
        launches = [(0, min(num_tasks, _paged_groups(problem, threads)))]
    else:
        launches = cuts(num_tasks, max_tasks_per_launch(builder, problem, tile.rows))
    for first, count in launches:
        launch(
            builder,
            "cpu/attend.c",
            problem,
            {"TILE_ROWS": tile.rows, "WORKSPACE_BYTES": workspace_bytes},
            apply(_num_groups, task_macs * count, count, threads),
            1,
            written=ATTEND_WRITES,
            num_parts=problem.num_parts,
            first_task=first,
            num_tasks=count,
        )


def _paged_groups(problem: Attention, threads: int) -> int:
    """Enough for a few tokens that are split among all threads, and for many that are not."""
    return max(problem.num_tokens * problem.num_kv_heads, 4 * threads)


def _num_groups(macs: int, num_tasks: int, threads: int) -> int:
    return max(min(macs // _SMALLEST_GROUP, num_tasks, threads * _GROUPS_PER_CORE), 1)
