"""Attention on a GPU's matrix units: the sizes for kernels_src/attention/matrix."""

from typing import NamedTuple

from xpu.core.integers import cdiv, next_power_of_two, round_up
from xpu.core.iteration import cuts
from xpu.kernels.attention.problem import (
    ATTEND_WRITES,
    PACK_WRITES,
    Attention,
    Tile,
    launch,
    launch_pack,
    max_tasks_per_launch,
)
from xpu.kernels.gemm.tiled import TURING_BYTES, WAVE_SIZES
from xpu.reference.attending import RUN
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder
from xpu.runtime.spec import Defines
from xpu.signatures.attention import BLOCK, block_bytes

ALIGNMENT = 16
MERGE_GROUP = 128
MERGE_BLOCKS_GROUP = 256

_MERGE_THREADS = 768  # of merge_decodes.c, whose registers fit a multiprocessor
_BAND = 16  # KV heads
_SMALL_HEAD = 4096 * 128  # elements of keys, up to which the blocks of two bands fit Hopper's L2
_FEW_RUNS = 4  # Up to here, one long sequence among short ones holds up little.
_REGISTERS = 1 << 16  # of one of NVIDIA's multiprocessors
_STATIC_SMEM = 3 << 10  # what a decoding group declares, and what the driver reserves for it
_RING_STATIC_SMEM = 1920  # the same for a group of hopper_loop.h

_LONG_HEAD = 512  # the one head_dim over 256 that has kernels here
_LONG_HEAD_STATIC_SMEM = 7 << 10

# For each multiprocessor. From here on, more resident decodes gain more than a third stage does.
_MANY_TASKS = 8

# For each multiprocessor, in a paged attention: Tile's min_tasks and few_tasks.
_PREFILL_TASKS = 2
_DECODE_TASKS = 4
_FEW_DECODE_TASKS = 0.5

SHORT_CHUNK = 16  # tokens, up to which a chunk can go through the kernel for decodes


class Waves(NamedTuple):
    pieces: int  # of 16 values, for one wave
    at_once: int  # pieces that wgmma multiplies before it waits; 0 for any other instruction
    stages: int
    registers: int  # that a thread may take on NVIDIA's GPUs


class _Group(NamedTuple):
    """A group of a kernel that attends."""

    defines: Defines
    threads: int
    smem_bytes: int  # dynamic
    residents: int  # groups that fit a multiprocessor
    workspace_bytes: int  # for the sums of earlier runs, unless shared memory has them


def _instruction(builder: Builder) -> str:
    return str(builder.variant.defines.get("TILE", "MMA"))


def _smem_bytes(problem: Attention, rows: int, stages: int) -> int:
    padding = 0 if problem.views.blocks else 9 * problem.head_dim
    stage_bytes = block_bytes(problem.head_dim) + padding
    return stages * stage_bytes + (rows + 1) * round_up(problem.head_dim, 32)


def _resident_stages(problem: Attention) -> int:
    return next_power_of_two(cdiv(problem.num_keys, BLOCK))


def _tile_rows(num_rows: int) -> int:
    return max(next_power_of_two(min(num_rows, 64)), 16)


def _can_decode(problem: Attention) -> bool:
    return problem.gqa_ratio <= 16 and problem.head_dim in (32, 64, 128, 256, _LONG_HEAD)


def _long_head_stages(builder: Builder, rows: int) -> int:
    """That fit shared memory beside the queries."""
    spare = builder.info.smem_bytes - _LONG_HEAD_STATIC_SMEM - (rows + 1) * _LONG_HEAD
    return spare // block_bytes(_LONG_HEAD)


def has_kernels(builder: Builder, head_dim: int) -> bool:
    """A block of long heads is more than the 64 KB of shared memory that Turing and AMD have."""
    return head_dim <= 256 or (head_dim == _LONG_HEAD and _long_head_stages(builder, 32) > 0)


def tile(builder: Builder, problem: Attention) -> Tile:
    """A short sequence is one task, which then reads k and v once and writes no blocks."""
    units = builder.info.units
    if (
        problem.head_dim <= 64
        and problem.num_keys <= RUN
        and problem.num_rows > 64
        and (problem.num_rows <= 128 or problem.batch_size * problem.num_kv_heads >= 4 * units)
        and 2 * _smem_bytes(problem, 128, _resident_stages(problem)) < builder.info.smem_bytes
    ):
        rows = 64 if problem.num_keys <= 128 else 128
        return Tile(rows, can_fuse=True, min_tasks=units, takes_head=True)
    rows = _tile_rows(problem.num_rows)
    if rows == 64:
        return Tile(rows, can_fuse=True, min_tasks=units)
    return Tile(
        rows,
        can_fuse=True,
        min_tasks=(3 if problem.num_runs <= _FEW_RUNS else 8) * units,
        few_tasks=units,
    )


def paged_tile(builder: Builder, problem: Attention, single_tokens: bool) -> Tile:
    units = builder.info.units
    max_rows = 64
    if problem.head_dim == _LONG_HEAD and builder.variant.family is not Family.HOPPER:
        max_rows = 32  # The sums of more would not fit the registers.
    if not single_tokens:
        return Tile(max_rows, can_fuse=False, min_tasks=_PREFILL_TASKS * units)
    return Tile(
        _tile_rows(min(problem.gqa_ratio, max_rows)),
        can_fuse=False,
        min_tasks=_DECODE_TASKS * units,
        few_tasks=int(_FEW_DECODE_TASKS * units),
        can_decode=_can_decode(problem),
    )


def short_chunk_tile(builder: Builder, problem: Attention) -> Tile | None:
    """All of a KV head's rows, where kernels_src/attention/matrix/short_chunk.h takes them."""
    rows = next_power_of_two(SHORT_CHUNK * problem.gqa_ratio)
    max_rows = 64 if problem.head_dim == 256 else 128  # The sums of more would be spilled.
    if builder.variant.family is not Family.HOPPER:
        return None
    if problem.head_dim not in (32, 64, 128, 256) or rows > max_rows:
        return None
    return paged_tile(builder, problem, single_tokens=True)._replace(rows=rows)


def _long_head_waves(builder: Builder, tile: Tile) -> Waves:
    """Eight waves share out the rows and the pieces, and have all the registers."""
    pieces = (tile.rows // 16) * (_LONG_HEAD // 16) // 8
    stages = max(min(_long_head_stages(builder, tile.rows), 3), 1)
    return Waves(pieces, 8 if tile.rows == 64 else 0, stages, 255)


def _waves(builder: Builder, problem: Attention, tile: Tile) -> Waves:
    if problem.head_dim == _LONG_HEAD:
        return _long_head_waves(builder, tile)
    pieces, has_bias = problem.head_dim // 16, problem.views.bias is not None
    is_hopper = builder.variant.family is Family.HOPPER
    has_async_copies = _instruction(builder) == "MMA" and builder.info.smem_bytes > TURING_BYTES
    if tile.takes_head:
        stages = _resident_stages(problem)
    elif has_async_copies and problem.views.blocks is not None:
        stages = 2
    else:
        stages = 1

    if problem.decodes > 1:  # Neither wgmma nor more waves make these short tasks faster.
        return Waves(min(pieces, 8), 0, stages, 255)
    if tile.rows < 64:  # Reading sets the pace, and more waves have more of it in flight.
        num_tasks = problem.paging.num_decodes * problem.num_kv_heads
        are_many = problem.decodes and num_tasks >= _MANY_TASKS * builder.info.units
        if stages == 2 and is_hopper and not are_many:
            stages = 3
        is_other_nvidia = _instruction(builder) == "MMA" and not is_hopper
        needs_more = has_bias or (problem.is_paged and pieces > (4 if is_other_nvidia else 8))
        return Waves(cdiv(pieces, cdiv(pieces, 4)), 0, stages, 255 if needs_more else 168)
    if not is_hopper:
        wave_pieces = cdiv(pieces, cdiv(pieces, 8))
        needs_fewer = wave_pieces <= 4 and has_async_copies and not problem.is_paged
        if problem.window or problem.softcap:  # Their bounds and shifts would be spilled.
            return Waves(wave_pieces, 0, stages, 168 if wave_pieces <= 4 else 255)
        return Waves(wave_pieces, 0, stages, 128 if needs_fewer else 168)
    if pieces == 2 and tile.takes_head and not (has_bias or problem.window):
        registers = 96  # A fifth group then fits.
    elif pieces <= 4:
        registers = 128
    elif pieces <= 8:
        registers = 168
    else:
        registers = 255
    return Waves(pieces, min(round_up(pieces, 2), 8), stages, registers)


def _group(builder: Builder, problem: Attention, tile: Tile, is_long: bool) -> _Group:
    """`is_long` says whether a task may have several runs."""
    instruction, waves = _instruction(builder), _waves(builder, problem, tile)
    waves_per_row = cdiv(problem.head_dim // 16, waves.pieces)
    threads = tile.rows // 16 * waves_per_row * WAVE_SIZES[instruction]
    residents = max(min(_REGISTERS // (waves.registers * threads), 8), 1)
    has_hopper_loop = (
        waves.at_once > 0
        and waves_per_row == 1
        and (tile.takes_head or waves.stages > 1)
        and not problem.decodes
        and problem.views.bias is None  # Either of these would spill.
        and problem.softcap is None
    )
    smem_bytes = _smem_bytes(problem, tile.rows, waves.stages)
    sums_bytes = tile.rows * waves_per_row * waves.pieces * 64
    # The sums of earlier runs wait in shared memory where that costs no resident group.
    has_room = residents * (smem_bytes + sums_bytes + _RING_STATIC_SMEM) <= builder.info.smem_bytes
    keeps_in_smem = has_hopper_loop and is_long and has_room
    if keeps_in_smem:
        smem_bytes += sums_bytes
    defines: Defines = {
        "TILE": instruction,
        "TILE_ROWS": tile.rows,
        "WAVE_PIECES": waves.pieces,
        "HOPPER": int(waves.at_once > 0),
        "AT_ONCE": waves.at_once,
        "STAGES": waves.stages,
        "RESIDENTS": residents,
        "AHEAD": residents * builder.info.units,
        "RESIDENT": int(tile.takes_head),
        "LONG": int(is_long),
        "BULK": int(builder.variant.family is Family.HOPPER),
        "STREAMS": int(tile.rows < 64 or problem.decodes > 0),
        "HOPPER_LOOP": int(has_hopper_loop),
        "KEEPS_IN_SMEM": int(keeps_in_smem),
    }
    return _Group(
        defines=defines,
        threads=threads,
        # Only CUDA has more shared memory than a kernel can declare.
        smem_bytes=smem_bytes if instruction == "MMA" else 0,
        residents=max(min(residents, builder.info.smem_bytes // (smem_bytes + _STATIC_SMEM)), 1),
        workspace_bytes=0 if keeps_in_smem else sums_bytes,
    )


def pack(builder: Builder, problem: Attention, num_tasks: int, num_parts: int) -> None:
    threads = 128 if problem.head_dim <= 64 else 256
    defines = {"TILE": _instruction(builder)}
    launch_pack(builder, "matrix/pack.c", problem, defines, threads, num_tasks, num_parts)


def _band(builder: Builder, problem: Attention) -> int:
    """The wider the last band, the sooner its long tasks start, and the more evenly all end."""
    if not problem.causal:
        return 1
    is_hopper = builder.variant.family is Family.HOPPER
    if is_hopper and problem.num_keys * problem.head_dim <= _SMALL_HEAD:
        return 2 * _BAND
    return _BAND


def attend(builder: Builder, problem: Attention, tile: Tile, num_tasks: int) -> None:
    has_runs = not problem.is_paged and not problem.split and problem.num_runs > 1
    group = _group(builder, problem, tile, is_long=has_runs or problem.is_paged)
    # In a paged attention, the sums of earlier runs can wait in the result.
    needs_workspace = has_runs and group.workspace_bytes > 0
    task_rows = problem.num_rows if tile.takes_head else tile.rows
    max_tasks = max_tasks_per_launch(builder, problem, task_rows)
    if needs_workspace:
        max_tasks = min(max_tasks, max(builder.block_bytes // group.workspace_bytes, 1))
    for first, count in cuts(num_tasks, max_tasks):
        workspace = None
        if needs_workspace:
            workspace = builder.temporary((count, group.workspace_bytes), "uint8")
        launch(
            builder,
            "matrix/attend.c",
            problem.with_views(workspace=workspace),
            group.defines,
            count,
            group.threads,
            written=ATTEND_WRITES,
            num_parts=problem.num_parts,
            first_task=first,
            num_tasks=count,
            band=_band(builder, problem),
            smem_bytes=group.smem_bytes,
        )


def _append_chunks(builder: Builder, problem: Attention) -> Attention:
    """It returns the problem with the quantized queries."""
    num_queries = problem.num_tokens * problem.num_kv_heads * problem.gqa_ratio
    queries = builder.temporary((num_queries, problem.head_dim + 16), "uint8")
    problem = problem.with_views(workspace=queries)
    wave = WAVE_SIZES[_instruction(builder)]
    launch(
        builder,
        "matrix/append_chunks.c",
        problem.with_views(partials=None),
        {"TILE": _instruction(builder)},
        problem.paging.num_decodes * problem.num_kv_heads * problem.decodes,
        round_up(problem.gqa_ratio * problem.head_dim // 16, wave) + wave,
        written=("workspace", *PACK_WRITES),
    )
    return problem


def decode(builder: Builder, problem: Attention, tile: Tile) -> None:
    """Single tokens or short chunks, in pages: see kernels_src/attention/matrix/decode.c."""
    if problem.decodes > 1:
        problem = _append_chunks(builder, problem)
    group, units = _group(builder, problem, tile, is_long=True), builder.info.units
    num_decodes, num_kv_heads = problem.paging.num_decodes, problem.num_kv_heads
    whole_groups, part_groups = num_decodes * num_kv_heads, group.residents * units
    if 4 * whole_groups <= part_groups:  # All groups are then resident at once.
        part_groups -= whole_groups
    max_rows = problem.decodes * problem.gqa_ratio
    max_parts = problem.paging.max_partials // max_rows
    part_groups = min(part_groups, max_parts * num_kv_heads)
    launch(
        builder,
        "matrix/decode.c",
        problem,
        group.defines,
        whole_groups + part_groups,
        group.threads,
        written=ATTEND_WRITES + PACK_WRITES,
        smem_bytes=group.smem_bytes,
    )
    if max_parts:
        # A chunk has so many rows that only smaller groups are all resident at once.
        threads = MERGE_BLOCKS_GROUP if problem.decodes == 1 else MERGE_GROUP
        groups = min(whole_groups * max_rows, _MERGE_THREADS // threads * units)
        launch(builder, "matrix/merge_decodes.c", problem, {}, groups, threads, written=["out"])
