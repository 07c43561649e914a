"""Attention of any size and on any device, as launches: quantize, attend, and merge split runs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xpu.core.integers import cdiv
from xpu.core.iteration import cuts
from xpu.core.view import View
from xpu.kernels.attention import matrix
from xpu.kernels.attention.placement import TOKEN_OPERANDS, heads_first, placed, planner_of
from xpu.kernels.attention.problem import BLOCKS_PER_RUN, Attention, Operands, launch
from xpu.kernels.attention.rope import with_rope
from xpu.kernels.loops.elementwise import fill_with_zeros
from xpu.kernels.placement import is_reachable
from xpu.runtime.program import Builder
from xpu.signatures.attention import BLOCK, AttentionArgs, PackedArgs, block_bytes

_BY_QUERY_HEAD = ("out", "q", "bias")


class DenseAttention(NamedTuple):
    """Attention over arrays of the shape (batch, heads, tokens, head_dim)."""

    out: View
    args: AttentionArgs

    def plan(self, builder: Builder) -> None:
        args = self.args
        if not (self.out.size and args.k.size):
            fill_with_zeros(builder, self.out)
            return
        _, num_kv_heads, _, head_dim = args.k.shape
        views = Operands(
            out=self.out,
            q=args.q,
            k=args.k,
            v=args.v,
            starts=args.starts and _by_sequence(args.starts, num_kv_heads),
            lengths=args.lengths and _by_sequence(args.lengths, num_kv_heads),
            bias=args.bias,
        )
        assert args.scale.constant is not None
        whole = Attention(views, head_dim, args.scale.constant, args.causal)
        for piece in _pieces(builder, whole):
            with placed(builder, piece) as problem:
                _attend(builder, problem)


class PackedAttention(NamedTuple):
    """Attention over sequences that lie end to end."""

    out: View
    args: PackedArgs

    def plan(self, builder: Builder) -> None:
        args = self.args
        num_seqs = args.cu_seqlens.size - 1
        if not (self.out.size and num_seqs and args.max_seqlen):
            return
        _, num_kv_heads, head_dim = args.k.shape
        views = Operands(
            out=heads_first(self.out),
            q=heads_first(args.q),
            k=heads_first(args.k),
            v=heads_first(args.v),
            starts=args.cu_seqlens,
            bias=args.bias,
        )
        assert args.scale.constant is not None
        problem = Attention(
            views,
            head_dim,
            args.scale.constant,
            args.causal,
            args.max_seqlen,
            window=None if args.window is None else args.window + 1,
            lookahead=0 if args.causal else args.window,
        )
        with placed(builder, problem) as problem:
            # Each sequence's view has all the tokens, and cu_seqlens says which are its own.
            batched = {
                name: view.permuted((1, 2, 3)).with_axis(0, num_seqs)
                for name, view in problem.views.by_name().items()
                if view and name in TOKEN_OPERANDS
            }
            cu_seqlens, bias = problem.views.starts, problem.views.bias
            assert cu_seqlens is not None
            problem = problem.with_views(
                **batched,
                starts=_by_sequence(cu_seqlens.narrowed(0, 0, num_seqs), num_kv_heads),
                lengths=_by_sequence(cu_seqlens.narrowed(0, 1, num_seqs), num_kv_heads),
                bias=bias and bias.with_axis(0, num_seqs),
            )
            for piece in _pieces(builder, problem):
                if args.frequencies is None:
                    _attend(builder, piece)
                else:
                    _attend(builder, with_rope(builder, piece, args.frequencies))


def _by_sequence(view: View, num_kv_heads: int) -> View:
    return view.relaid((view.shape[0], num_kv_heads, 1, 1), (view.strides[0], 0, 0, 0))


def _pieces(builder: Builder, problem: Attention) -> Iterator[Attention]:
    """Sequences, or heads of one, few enough that their temporaries fit a block of the arena."""
    batch_size, num_kv_heads = problem.batch_size, problem.num_kv_heads
    views = {name: view for name, view in problem.views.by_name().items() if view}
    head_bytes = cdiv(problem.num_keys, BLOCK) * block_bytes(problem.head_dim)
    for view in views.values():
        if not is_reachable(builder, view):
            head_bytes += view.unbroadcast().size * view.itemsize // (batch_size * num_kv_heads)
    if batch_size * num_kv_heads * head_bytes <= builder.block_bytes:
        yield problem
        return
    max_heads = max(builder.block_bytes // head_bytes, 1)
    sequence_cuts = cuts(batch_size, max(max_heads // num_kv_heads, 1))
    for sequences, (first, count) in itertools.product(
        sequence_cuts, cuts(num_kv_heads, max_heads)
    ):
        narrowed = {}
        for name, view in views.items():
            ratio = problem.gqa_ratio if name in _BY_QUERY_HEAD else 1
            narrowed[name] = view.narrowed(0, *sequences).narrowed(1, ratio * first, ratio * count)
        yield problem.with_views(**narrowed)
        builder.checkpoint()


def _attend(builder: Builder, problem: Attention) -> None:
    planner = planner_of(builder, problem.head_dim)
    tile = planner.tile(builder, problem)
    all_heads = problem.batch_size * problem.num_kv_heads
    num_tasks = all_heads if tile.takes_head else all_heads * cdiv(problem.num_rows, tile.rows)

    fuses = tile.takes_head or (tile.can_fuse and problem.num_rows <= tile.rows)
    if not fuses:
        num_blocks = cdiv(problem.num_keys, BLOCK)
        shape = problem.batch_size, problem.num_kv_heads, num_blocks, block_bytes(problem.head_dim)
        problem = problem.with_views(blocks=builder.temporary(shape, "uint8"))
        keys = problem.for_packing().with_views(out=None, q=None)
        planner.pack(builder, keys, all_heads * num_blocks, num_blocks)

    if problem.window is not None:  # It keeps every task short.
        planner.attend(builder, problem, tile, num_tasks)
        return
    by_blocks = problem.num_keys > 2 * BLOCK and num_tasks * problem.num_runs <= tile.few_tasks
    by_runs = problem.num_runs > 1 and num_tasks < tile.min_tasks
    split = replace(problem, split=1 if by_blocks else BLOCKS_PER_RUN)
    partials = all_heads, problem.num_rows, split.num_parts, split.partial_words
    if not (by_blocks or by_runs) or 4 * math.prod(partials) > builder.block_bytes:
        planner.attend(builder, problem, tile, num_tasks)
        return

    split = split.with_views(partials=builder.temporary(partials, "float32"))
    planner.attend(builder, split, tile, num_tasks * split.num_parts)
    if by_blocks:
        file, threads = "matrix/merge_blocks.c", matrix.MERGE_BLOCKS_GROUP
    else:
        file, threads = "merge.c", planner.MERGE_GROUP
    groups = all_heads * problem.num_rows
    launch(builder, file, split, {}, groups, threads, written=["out"], num_parts=split.num_parts)
