"""From a gemm of any rank and size, on the host or the device, to launches.

`multiply` takes these steps, and for a typical layer all but the last change nothing:

1. Merge the batch axes, or loop over them.
2. Transpose the gemm if its kernel would be faster that way.
3. Split K if it is very long.
4. Cut M and N into blocks that fit one launch's limits on time and memory.
5. Upload or repack the operands that the kernel cannot read where they are.
6. Hand each block to the device's planner: hopper.py, few_rows.py, tiled.py, nibbles.py or cpu.py.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

from xpu.core.integers import cdiv, round_up
from xpu.core.iteration import Operands, coalesce, cuts, runs
from xpu.core.symbols import decide
from xpu.core.weight import PADDING
from xpu.kernels.gemm import cpu, few_rows, hopper, nibbles, tiled
from xpu.kernels.gemm.arguments import launch_kernel
from xpu.kernels.gemm.problem import (
    A_FIRST,
    B_FIRST,
    B_SECOND,
    BATCH,
    GEMV_ROWS,
    OUT,
    A,
    B,
    Epilogue,
    Gemm,
    K,
    M,
    N,
    Planner,
)
from xpu.kernels.placement import UNUSED, is_reachable, staged
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder

_PLANNERS: dict[Family, Planner] = {Family.HOPPER: hopper, Family.GPU: tiled, Family.CPU: cpu}

# Kernels count in 32 bits.
_MAX_RESULTS = 1 << 31
_MAX_LINES = 1 << 28

_MIN_SPLIT_K = 1 << 13
_MAX_SPLIT_K = 1 << 16
_CUT_ALIGNMENT = 256  # lines; cutting at its multiples leaves whole tiles and aligned rows
_MIN_TILE_N = 32


def planner(builder: Builder) -> Planner:
    return _PLANNERS[builder.variant.family]


def multiply(builder: Builder, gemm: Gemm) -> None:
    for part in _with_one_batch_axis(gemm):
        part = _oriented(part)
        k = split_k = part.shape[K]
        if k >= 4 * _MIN_SPLIT_K and not gemm.packed:
            split_k = decide(_split_length, *part.shape, builder.info.units)
        if split_k < k:
            _multiply_split_k(builder, part, split_k)
        else:
            _multiply_in_blocks(builder, part)


def _multiply_in_blocks(builder: Builder, gemm: Gemm) -> None:
    out = gemm.views[OUT]
    max_results = _MAX_RESULTS
    if not is_reachable(builder, out):  # Each block's results go through a temporary.
        max_results = builder.block_bytes // out.itemsize
    max_results = min(max_results, builder.max_macs // gemm.shape[K])
    blocks = _blocks(gemm, max_results, max_lines(builder, gemm, A), max_lines(builder, gemm, B))

    for index, block in enumerate(blocks):
        if index:
            builder.checkpoint()
        with on_device(builder, block) as ready:
            _launch(builder, ready)


def multiply_groups(builder: Builder, gemm: Gemm) -> None:
    """A gemm with a grouping, whose result and blocks are on the device. Only its list is cut."""
    grouping = gemm.grouping
    assert grouping is not None
    num_blocks, block_rows, n, k = gemm.tiled_shape
    max_results = min(_MAX_RESULTS, builder.max_macs // k)
    max_blocks = max(max_results // (round_up(block_rows, GEMV_ROWS) * n), 1)
    with on_device(builder, gemm) as ready:
        for start, count in cuts(num_blocks, max_blocks):
            if start:
                builder.checkpoint()
            part = grouping._replace(blocks=grouping.blocks.narrowed(0, start, count))
            _launch(builder, ready._replace(grouping=part))


def _launch(builder: Builder, gemm: Gemm) -> None:
    if few_rows.suits(builder, gemm):
        few_rows.launch(builder, gemm)
    elif gemm.packed and builder.variant.family is not Family.CPU:
        nibbles.launch(builder, gemm)
    else:
        planner(builder).launch(builder, gemm)


# Batch axes and orientation


def _with_one_batch_axis(gemm: Gemm) -> Iterator[Gemm]:
    """Gemms of the axes (batch, M, N, K) that together make up this one.

    Axes along which b stays the same join M, where the strides allow: that makes the tokens of
    all sequences one tall matrix. Of the rest, the longest is the batch, and the others are loops.
    """
    views = gemm.views
    outer_rank = len(gemm.shape) - 2  # of the batch axes and M
    if outer_rank == 1:
        yield gemm._replace(views=[view.with_axis(0) for view in views])
        return

    b_side = views[B], views[B_FIRST], views[B_SECOND]
    row_axes = [axis for axis in range(outer_rank) if not any(v.strides[axis] for v in b_side)]
    rows, loops = _split_off_longest_axis([view.permuted(row_axes) for view in views])
    for axis in range(outer_rank):
        if axis not in row_axes:
            loops = [
                loop.with_axis(0, view.shape[axis], view.strides[axis])
                for loop, view in zip(loops, views, strict=True)
            ]
    batches, loops = _split_off_longest_axis(loops)

    for index in itertools.product(*map(range, loops[OUT].shape)):
        parts = []
        for view, batch, row, loop in zip(views, batches, rows, loops, strict=True):
            shape = (*batch.shape, *row.shape, *view.shape[outer_rank:])
            strides = (*batch.strides, *row.strides, *view.strides[outer_rank:])
            offset = sum(i * stride for i, stride in zip(index, loop.strides, strict=True))
            parts.append(view.relaid(shape, strides, offset))
        yield gemm._replace(views=parts)


def _split_off_longest_axis(views: Operands) -> tuple[Operands, Operands]:
    """Merges the axes that can be merged. Gives views of the longest one, and views of the rest."""
    views = coalesce(views)
    shape = views[OUT].shape
    longest = max(range(len(shape)), key=shape.__getitem__)
    rest = [axis for axis in range(len(shape)) if axis != longest]
    return [view.permuted([longest]) for view in views], [view.permuted(rest) for view in views]


def _oriented(gemm: Gemm) -> Gemm:
    """Kernels want a very short side as M, and otherwise a result that is contiguous along N."""
    if gemm.packed:
        return gemm
    _, m, n, _ = gemm.shape
    strides = gemm.views[OUT].strides
    if n <= GEMV_ROWS:
        return gemm.transposed() if n < m else gemm
    is_m_major = abs(strides[M]) < abs(strides[N])
    return gemm.transposed() if is_m_major and m > GEMV_ROWS else gemm


# Cutting into blocks


def max_lines(builder: Builder, gemm: Gemm, operand: int) -> int:
    """How many lines of A or B one launch may take."""
    if is_reachable(builder, gemm.views[operand]) and _reads_in_place(builder, gemm, operand):
        return _MAX_LINES
    return max_copied_lines(builder, gemm)


def max_copied_lines(builder: Builder, gemm: Gemm) -> int:
    """How many lines fit one temporary. The repacking kernel spends 512 bytes' time on any line."""
    return max(builder.block_bytes // max(gemm.shape[K], 512), 1)


def _blocks(gemm: Gemm, max_results: int, max_m: int, max_n: int) -> Iterator[Gemm]:
    batches, m, n, _ = gemm.shape
    # A launch spends as much on a thin matrix as on one of whole tiles.
    padded_m, padded_n = round_up(m, GEMV_ROWS), round_up(n, _MIN_TILE_N)
    if (
        batches * padded_m <= max_m
        and batches * padded_n <= max_n
        and batches * padded_m * padded_n <= max_results
    ):
        yield gemm
        return

    # N is cut first, as if there were at most 4096 rows. That keeps blocks from getting thin.
    block_m = _aligned_cut(int(m), max_m)
    max_block_n = min(max_n, max_results // round_up(min(block_m, 4096), GEMV_ROWS))
    block_n = _aligned_cut(int(n), max_block_n)
    if gemm.packed:
        block_n = round_up(block_n, PADDING)
    block_m = _aligned_cut(block_m, max_results // block_n)
    padded_m, padded_n = round_up(block_m, GEMV_ROWS), round_up(block_n, _MIN_TILE_N)
    block_batches = min(max_results // (padded_m * padded_n), max_m // padded_m, max_n // padded_n)

    all_cuts = cuts(batches, max(block_batches, 1)), cuts(n, block_n), cuts(m, block_m)
    for batch_cut, n_cut, m_cut in itertools.product(*all_cuts):
        yield gemm.narrowed(BATCH, *batch_cut).narrowed(N, *n_cut).narrowed(M, *m_cut)


def _aligned_cut(extent: int, limit: int) -> int:
    """All of an extent if it is within the limit, and else a piece that keeps the rest aligned."""
    if extent <= limit:
        return extent
    aligned = limit - limit % _CUT_ALIGNMENT
    return int(max(aligned or limit, 1))


# Placing operands


@contextmanager
def on_device(builder: Builder, gemm: Gemm) -> Iterator[Gemm]:
    """The gemm with operands that its kernel can read. On leaving, its result is downloaded."""
    with staged(builder, gemm.views, {OUT}) as views:
        gemm = gemm._replace(views=views)
        unreadable = [side for side in (A, B) if not _reads_in_place(builder, gemm, side)]
        if unreadable:
            gemm = _repacked(builder, gemm, unreadable)
        yield gemm


def _reads_in_place(builder: Builder, gemm: Gemm, operand: int) -> bool:
    if operand == B and gemm.packed:
        return True
    return planner(builder).reads_in_place(operand, gemm.lines(operand))


def _repacked(builder: Builder, gemm: Gemm, operands: list[int]) -> Gemm:
    sources = []
    for operand in operands:
        lines = gemm.lines(operand)
        # An operand that all batches share is copied once.
        sources.append(lines if lines.strides[BATCH] else lines.narrowed(BATCH, 0, 1))

    views = list(gemm.views)
    for operand, copy in zip(operands, planner(builder).repacked(builder, sources), strict=True):
        views[operand] = copy.with_axis(N if operand == A else M)
    padded_k = views[operands[0]].shape[K]
    shape = (*views[OUT].shape[:K], padded_k)
    return gemm._replace(views=[view.unbroadcast().broadcast_to(shape) for view in views])


# Split-K


def _split_length(batches: int, m: int, n: int, k: int, units: int) -> int:
    """K is cut where it is very long, or where the tiles alone cannot fill the device."""
    tiles = batches * cdiv(m, 64) * cdiv(n, _MIN_TILE_N)
    splits = cdiv(units, tiles)
    return min(max(round_up(cdiv(k, splits), 128), _MIN_SPLIT_K), _MAX_SPLIT_K)


def _multiply_split_k(builder: Builder, gemm: Gemm, split_k: int) -> None:
    """The splits are a batch of plain sums. A second kernel adds them and runs the epilogue."""
    splits = cdiv(gemm.shape[K], split_k)
    for block in _blocks(gemm, builder.block_bytes // (4 * splits), _MAX_LINES, _MAX_LINES):
        sums = builder.temporary((splits, *block.shape[:K]), "int32")
        # The whole splits are one batch, and a shorter last one is another.
        for start, count, length in runs(gemm.shape[K], split_k):
            a, b = (
                block.views[side].blocked(K, start, count, length).permuted((3, 0, 1, 2, 4))
                for side in (A, B)
            )
            out = sums.narrowed(0, start // split_k, count).with_axis(4, length)
            no_terms = [UNUSED.broadcast_to(out.shape)] * 4
            for part in _with_one_batch_axis(Gemm(Epilogue.SUMS, [out, a, b, *no_terms], length)):
                _multiply_in_blocks(builder, part)

        # The second kernel takes the sums as a, with the splits along K, and has no b.
        a = sums.permuted((1, 2, 3, 0))
        views = [view.narrowed(K, 0, splits) for view in block.views]
        views = [views[OUT], a, UNUSED.broadcast_to(a.shape), *views[A_FIRST:]]
        with staged(builder, views, {OUT}) as placed:
            groups = cdiv(math.prod(block.shape[:K]), 64)
            reduction = block._replace(views=placed)
            launch_kernel(builder, "split_k.c", reduction, {}, groups=groups, block=64)
