"""Attention over a paged KV cache, as launches that depend on shapes alone.

Only the device knows the sequences' lengths. So a first kernel writes a schedule: the pages to
fill, the tasks that attend, and the rows whose runs were split and have to be merged. The launches
that follow are large enough for any schedule. On matrix units, decodes skip all that: their one
kernel finds its own tasks. So do short chunks on Hopper.
"""

from dataclasses import replace
from typing import NamedTuple

from xpu.core.integers import cdiv
from xpu.core.view import View
from xpu.kernels.attention import cpu, matrix
from xpu.kernels.attention.placement import heads_first, placed, planner_of
from xpu.kernels.attention.problem import (
    BLOCKS_PER_RUN,
    Attention,
    PagedOperands,
    Paging,
    Tile,
    launch,
)
from xpu.kernels.loops.elementwise import copy
from xpu.kernels.placement import is_reachable, uploaded
from xpu.runtime.program import Builder
from xpu.signatures.attention import BLOCK, PagedArgs

# For the sums of split sequences. When they are used up, the device has plenty of tasks anyway.
_PARTIAL_BYTES = 64 << 20
_DECODE_PARTIAL_BYTES = 32 << 20

_SPLIT_TASKS = 256  # that a schedule can always hold besides the tiles: 2^17 keys of one tile
_TASK_BYTES = 32  # an entry of the schedule


class PagedAttention(NamedTuple):
    """Rope, the append to a paged KV cache, and causal attention over it."""

    out: View
    args: PagedArgs
    reads_early: bool
    max_chunk: int | None

    def plan(self, builder: Builder) -> None:
        args, planner = self.args, planner_of(builder, self.args.q.shape[2])
        num_tokens, num_seqs, num_decodes = (
            args.positions.size,
            args.table_starts.size,
            args.num_decodes,
        )
        if not (num_tokens and num_seqs and args.max_seqlen):
            return
        has_prefill = num_seqs > num_decodes and num_tokens > num_decodes
        with placed(builder, self._problem(builder)) as problem:
            if planner is matrix and not num_decodes and self._has_short_chunks:
                chunk_tile = matrix.short_chunk_tile(builder, problem)
                if chunk_tile:
                    _decode(builder, problem, chunk_tile, num_seqs, matrix.SHORT_CHUNK)
                    return
            decode_tile = planner.paged_tile(builder, problem, single_tokens=True)
            prefill_tile = planner.paged_tile(builder, problem, single_tokens=False)
            if has_prefill and decode_tile == prefill_tile:
                _scheduled(builder, problem, prefill_tile, range(num_seqs), range(num_tokens))
                return
            if num_decodes and decode_tile.can_decode:
                _decode(builder, problem, decode_tile, num_decodes, 1)
            elif num_decodes:
                _scheduled(builder, problem, decode_tile, range(num_decodes), range(num_decodes))
            if has_prefill:
                seqs, tokens = range(num_decodes, num_seqs), range(num_decodes, num_tokens)
                _scheduled(builder, problem, prefill_tile, seqs, tokens)

    @property
    def _has_short_chunks(self) -> bool:
        return self.max_chunk is not None and self.max_chunk <= matrix.SHORT_CHUNK

    def _problem(self, builder: Builder) -> Attention:
        args = self.args
        kv_cache = args.kv_cache
        if not is_reachable(builder, kv_cache):
            raise ValueError(
                f"kv_cache is not in the memory of {builder.device}; make it with xpu.asarray there"
            )
        if kv_cache.strides[2] != 1 or not kv_cache.narrowed(2, 0, 1).is_aligned(16):
            raise ValueError(
                "kv_cache has pages that are not contiguous and aligned to 16 bytes; "
                "make it with xpu.asarray"
            )
        views = PagedOperands(
            out=heads_first(self.out),
            q=heads_first(args.q),
            k=args.k and heads_first(args.k),
            v=args.v and heads_first(args.v),
            blocks=heads_first(kv_cache),
            frequencies=_contiguous(builder, args.frequencies),
            positions=_contiguous(builder, args.positions),
            cu_seqlens=_contiguous(builder, args.cu_seqlens),
            block_tables=_contiguous(builder, args.block_tables),
            table_starts=_contiguous(builder, args.table_starts),
            sinks=args.sinks and _contiguous(builder, args.sinks),
        )
        # A kernel has just copied any of these that has gaps, or filled a cache that is only read.
        tables = args.positions, args.cu_seqlens, args.block_tables, args.table_starts
        early = args.frequencies, *tables
        are_ready = args.k is not None and all(view.is_contiguous for view in early)
        paging = Paging(
            num_decodes=args.num_decodes,
            table_size=args.block_tables.size,
            reads_early=int(self.reads_early and are_ready),
        )
        assert args.scale.constant is not None
        return Attention(
            views,
            head_dim=args.q.shape[2],
            scale=args.scale.constant,
            causal=True,
            max_seqlen=args.max_seqlen,
            paging=paging,
            window=args.window,
            softcap=args.softcap,
        )


def _contiguous(builder: Builder, view: View) -> View:
    view = uploaded(builder, view)
    if view.is_contiguous:
        return view
    dense = builder.temporary(view.shape, view.dtype)
    copy(builder, dense, view)
    return dense


def _with_partials(builder: Builder, problem: Attention, wanted: int, limit: int) -> Attention:
    """With memory for `wanted` partial sums in each KV head, as far as `limit` bytes go."""
    partial_bytes = 4 * problem.num_kv_heads * problem.partial_words
    max_partials = min(wanted, min(limit, builder.block_bytes) // partial_bytes)
    if not max_partials:
        return problem
    shape = problem.num_kv_heads, max_partials, problem.partial_words
    problem = replace(problem, paging=problem.paging._replace(max_partials=max_partials))
    return problem.with_views(partials=builder.temporary(shape, "float32"))


def _decode(
    builder: Builder, problem: Attention, tile: Tile, num_decodes: int, max_tokens: int
) -> None:
    """For the first sequences, each of which has up to `max_tokens` new ones."""
    num_kv_heads = problem.num_kv_heads
    are_few = num_decodes * num_kv_heads <= tile.few_tasks
    num_runs = problem.runs_to_split(max_tokens)
    max_parts = num_decodes * num_runs if num_runs > 1 else 0
    if are_few and problem.keys_seen > 2 * BLOCK:
        # A window may start inside a block.
        num_keys = problem.keys_seen + max_tokens - 1 + BLOCK - 1
        num_blocks = cdiv(min(num_keys, problem.max_seqlen), BLOCK)
        all_blocks = num_decodes * num_blocks
        few_blocks = BLOCKS_PER_RUN * tile.few_tasks // num_kv_heads
        max_parts = max(max_parts, min(all_blocks, few_blocks))
    paging = problem.paging._replace(
        num_decodes=num_decodes,
        min_tasks=tile.min_tasks,
        few_tasks=tile.few_tasks if are_few else 0,
    )
    problem = replace(problem, decodes=max_tokens, paging=paging)
    wanted = max_parts * max_tokens * problem.gqa_ratio
    limit = _DECODE_PARTIAL_BYTES if max_tokens == 1 else _PARTIAL_BYTES
    problem = _with_partials(builder, problem, wanted, limit)
    matrix.decode(builder, problem, tile)


def _scheduled(
    builder: Builder, problem: Attention, tile: Tile, seqs: range, tokens: range
) -> None:
    """Attention for some of the sequences, which have no tokens but these."""
    planner, units = planner_of(builder, problem.head_dim), builder.info.units
    num_kv_heads, num_rows = problem.num_kv_heads, len(tokens) * problem.gqa_ratio
    num_seqs = min(len(seqs), len(tokens))  # that can have a token

    # A sequence may add a tile that is not full. Splitting uses the entries that no sequence does.
    max_tiles = min(
        num_rows // tile.rows + num_seqs, len(tokens) * cdiv(problem.gqa_ratio, tile.rows)
    )
    decodes = max(problem.paging.num_decodes - seqs.start, 0)
    usual_tiles = min(num_rows // tile.rows + decodes, max_tiles)
    split_tasks, num_runs = 0, problem.runs_to_split(len(tokens))
    if num_runs > 1 and tile.min_tasks:
        split_tasks = max(_SPLIT_TASKS, 2 * tile.min_tasks // num_kv_heads)
        split_tasks = min(split_tasks, max_tiles * num_runs)
    max_tasks = max(max_tiles, usual_tiles + split_tasks)
    max_pack_tasks = min(len(tokens), len(tokens) // BLOCK + 2 * num_seqs)
    paging = problem.paging._replace(
        first_seq=seqs.start,
        end_seq=seqs.stop,
        max_tasks=max_tasks,
        max_pack_tasks=max_pack_tasks,
        min_tasks=tile.min_tasks,
    )
    num_entries = 1 + 2 * max_tasks + max_pack_tasks
    problem = replace(problem, paging=paging).with_views(
        cos_sin=builder.temporary((tokens.stop, problem.head_dim), "float32"),
        schedule=builder.temporary((num_entries, _TASK_BYTES), "uint8"),
    )
    wanted = min(split_tasks * min(tile.rows, num_rows), num_rows * num_runs)
    problem = _with_partials(builder, problem, wanted, _PARTIAL_BYTES)

    if planner is cpu:
        threads, group_tokens, merge_groups = 1, 64, cdiv(units, 8)
    else:
        threads, group_tokens, merge_groups = builder.default_group, 8, 8 * units
    defines = {"TILE_ROWS": tile.rows}
    launch(
        builder,
        "schedule.c",
        problem,
        {**defines, "GROUP_TOKENS": group_tokens, "TASK_BYTES": _TASK_BYTES},
        cdiv(len(tokens), group_tokens),
        threads,
        written=["cos_sin", "schedule"],
        first_task=tokens.start,
        num_tasks=len(tokens),
    )
    if problem.views.k is not None:
        # The groups go round until the schedule's pages are done, so empty sequences cost nothing.
        pack_groups = max((cdiv(len(tokens), BLOCK) + 8) * num_kv_heads, 4 * units)
        keys = problem.for_packing().with_views(sinks=None)
        planner.pack(builder, keys, min(pack_groups, max_pack_tasks * num_kv_heads), 1)
    planner.attend(builder, problem, tile, max_tasks * num_kv_heads)
    if problem.views.partials:
        groups = min(merge_groups, num_rows * num_kv_heads)
        launch(builder, "merge.c", problem, defines, groups, planner.MERGE_GROUP, written=["out"])
