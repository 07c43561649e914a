"""A gemm of any rank, size and home, cut into blocks that one launch takes."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

from xpu.core.integers import cdiv, round_up
from xpu.core.iteration import Operands, coalesce, cuts, runs
from xpu.core.symbols import decide
from xpu.core.weight import PADDING
from xpu.kernels.gemm import cpu, hopper, nibbles, problem, tiled
from xpu.kernels.gemm.problem import B_TERMS, BATCH, GEMV_ROWS, OUT, A, B, Gemm, K, M, N, Planner
from xpu.kernels.placement import UNUSED, is_reachable, staged
from xpu.runtime.dispatch import Family
from xpu.runtime.program import Builder

_PLANNERS: dict[Family, Planner] = {Family.HOPPER: hopper, Family.GPU: tiled, Family.CPU: cpu}

_LAUNCH_RESULTS = 1 << 31
_LAUNCH_LINES = 1 << 28
_LONGEST_SPLIT, _SHORTEST_SPLIT = 1 << 16, 1 << 13
_ALIGNED_LINES = 256


def planner(builder: Builder) -> Planner:
    return _PLANNERS[builder.variant.family]


def multiply(builder: Builder, gemm: Gemm) -> None:
    for each in map(_oriented, _with_one_batch_axis(gemm)):
        split = each.shape[K]
        if split >= 4 * _SHORTEST_SPLIT and not gemm.packed:
            split = decide(_split_length, *each.shape, builder.info.units)
        if split < each.shape[K]:
            _multiply_split_k(builder, each, split)
        else:
            _multiply_in_blocks(builder, each)


def _multiply_in_blocks(builder: Builder, gemm: Gemm) -> None:
    out, k = gemm.views[OUT], gemm.shape[K]
    results = _LAUNCH_RESULTS if is_reachable(builder, out) else builder.block_bytes // out.itemsize
    limits = min(results, builder.max_macs // k), *(most_lines(builder, gemm, i) for i in (A, B))
    for index, block in enumerate(_blocks(gemm, *limits)):
        if index:
            builder.checkpoint()
        with placed(builder, block) as ready:
            is_for_gpu = ready.packed and builder.variant.family is not Family.CPU
            (nibbles if is_for_gpu else planner(builder)).launch(builder, ready)


@contextmanager
def placed(builder: Builder, gemm: Gemm) -> Iterator[Gemm]:
    """The gemm as its kernel takes it. On leaving, its result goes home."""
    with staged(builder, gemm.views, {OUT}) as views:
        gemm, family = gemm._replace(views=views), planner(builder)
        if misfits := [k for k in (A, B) if not _reads_in_place(builder, gemm, k)]:
            lines = [
                each if each.strides[0] else each.narrowed(0, 0, 1)
                for each in map(gemm.lines, misfits)
            ]
            for k, copy in zip(misfits, family.repacked(builder, lines), strict=True):
                views[k] = copy.with_axis(N if k == A else M)
            shape = (*views[OUT].shape[:K], views[misfits[0]].shape[K])
            gemm = gemm._replace(views=[view.unbroadcast().broadcast_to(shape) for view in views])
        yield gemm


def _reads_in_place(builder: Builder, gemm: Gemm, k: int) -> bool:
    return bool(k == B and gemm.packed) or planner(builder).reads_in_place(k, gemm.lines(k))


def most_lines(builder: Builder, gemm: Gemm, k: int) -> int:
    """How many lines of a or b one launch may take."""
    stays = is_reachable(builder, gemm.views[k]) and _reads_in_place(builder, gemm, k)
    return _LAUNCH_LINES if stays else lines_in_block(builder, gemm)


def lines_in_block(builder: Builder, gemm: Gemm) -> int:
    return max(
        builder.block_bytes // max(gemm.shape[K], 512), 1
    )  # A group repacks 512 bytes of each.


def _blocks(gemm: Gemm, results: int, a_lines: int, b_lines: int) -> Iterator[Gemm]:
    batches, m, n, _ = gemm.shape
    # A launch spends as much on a thin matrix as on one of whole tiles.
    tall, wide = round_up(m, GEMV_ROWS), round_up(n, 32)
    if batches * tall <= a_lines and batches * wide <= b_lines and batches * tall * wide <= results:
        yield gemm
        return
    m = _aligned(int(m), a_lines)
    n = _aligned(int(n), min(b_lines, results // round_up(min(m, 4096), GEMV_ROWS)))
    n = round_up(n, PADDING) if gemm.packed else n
    m = _aligned(m, results // n)
    tall, wide = round_up(m, GEMV_ROWS), round_up(n, 32)
    batches = max(min(results // (tall * wide), a_lines // tall, b_lines // wide), 1)
    axes = {BATCH: batches, N: n, M: m}
    for corner in itertools.product(*(cuts(gemm.shape[axis], size) for axis, size in axes.items())):
        block = gemm
        for axis, cut in zip(axes, corner, strict=True):
            block = block.narrowed(axis, *cut)
        yield block


def _aligned(extent: int, limit: int) -> int:
    """All of an extent if it is within the limit, and else a piece that keeps the rest aligned."""
    return extent if extent <= limit else int(max(limit - limit % _ALIGNED_LINES or limit, 1))


def _with_one_batch_axis(gemm: Gemm) -> Iterator[Gemm]:
    """Batch axes along which b stays the same join the rows, where the strides allow."""
    views, rank = gemm.views, len(gemm.shape) - 2
    if rank == 1:
        yield gemm._replace(views=[view.with_axis(0) for view in views])
        return
    like_rows = [d for d in range(rank) if not any(views[k].strides[d] for k in (B, *B_TERMS))]
    rows, others = _longest_axis([view.permuted(like_rows) for view in views])
    for d in range(rank):
        if d not in like_rows:
            others = [
                other.with_axis(0, view.shape[d], view.strides[d])
                for other, view in zip(others, views, strict=True)
            ]
    batch, others = _longest_axis(others)
    for index in itertools.product(*map(range, others[OUT].shape)):
        yield gemm._replace(
            views=[
                view.relaid(
                    (*each.shape, *row.shape, *view.shape[rank:]),
                    (*each.strides, *row.strides, *view.strides[rank:]),
                    sum(map(math.prod, zip(index, other.strides, strict=True))),
                )
                for view, each, row, other in zip(views, batch, rows, others, strict=True)
            ]
        )


def _longest_axis(operands: Operands) -> tuple[Operands, Operands]:
    """Once the axes are merged: the longest one, and the rest."""
    operands = coalesce(operands)
    axes = range(operands[OUT].ndim)
    longest = max(axes, key=operands[OUT].shape.__getitem__)
    rest = [d for d in axes if d != longest]
    return [v.permuted([longest]) for v in operands], [v.permuted(rest) for v in operands]


def _oriented(gemm: Gemm) -> Gemm:
    """Kernels want the short side as rows, and else the result's neighbours as columns."""
    (_, m, n, _), strides = gemm.shape, gemm.views[OUT].strides
    if gemm.packed:
        return gemm
    if n <= GEMV_ROWS:
        return gemm.swapped() if n < m else gemm
    return gemm.swapped() if abs(strides[M]) < abs(strides[N]) and m > GEMV_ROWS else gemm


def _split_length(batches: int, m: int, n: int, k: int, units: int) -> int:
    """K is cut where it is very long, or where the results alone cannot fill the device."""
    tiles = batches * cdiv(m, 64) * cdiv(n, 32)
    return min(max(round_up(cdiv(k, cdiv(units, tiles)), 128), _SHORTEST_SPLIT), _LONGEST_SPLIT)


def _multiply_split_k(builder: Builder, gemm: Gemm, split: int) -> None:
    """The splits are a batch of plain sums, and a second kernel adds them and finds the scores."""
    count = cdiv(gemm.shape[K], split)
    for block in _blocks(gemm, builder.block_bytes // (4 * count), _LAUNCH_LINES, _LAUNCH_LINES):
        sums = builder.temporary((count, *block.shape[:K]), "int32")
        for start, splits, extent in runs(gemm.shape[K], split):
            codes = [block.views[k].blocked(K, start, splits, extent) for k in (A, B)]
            codes = [view.permuted((3, 0, 1, 2, 4)) for view in codes]
            out = sums.narrowed(0, start // split, splits).with_axis(4, extent)
            views = [out, *codes, *[UNUSED.broadcast_to(out.shape)] * 4]
            for each in _with_one_batch_axis(Gemm(problem.Epilogue.SUMS, views, extent)):
                _multiply_in_blocks(builder, each)

        stacked = sums.permuted((1, 2, 3, 0))
        out, _, _, *terms = (view.narrowed(K, 0, count) for view in block.views)
        with staged(
            builder, [out, stacked, UNUSED.broadcast_to(stacked.shape), *terms], {OUT}
        ) as views:
            groups = cdiv(math.prod(block.shape[:K]), 64)
            problem.launch(builder, "split_k.c", block._replace(views=views), {}, groups, 64)
