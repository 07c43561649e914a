"""A product of any rank, size and home, cut into blocks that one launch takes."""

import itertools
import math
from collections.abc import Iterator

from xpu.products import kernels
from xpu.products.placement import Placer
from xpu.products.product import (
    B_TERMS,
    BATCH,
    COLUMNS,
    DEPTH,
    FEW_ROWS,
    OUT,
    ROWS,
    A,
    B,
    Product,
    launch,
    pieces_in,
)
from xpu.runtime.spaces import Space, runs, simplify
from xpu.walks.layout import UNUSED

BLOCK_BYTES = 256 << 20  # the most that is copied of one operand at a time

_LAUNCH_RESULTS = 1 << 31
_LAUNCH_LINES = 1 << 28
_CPU_PRODUCTS = 1 << 38  # in one launch; few enough for Ctrl-C to be prompt
_LONGEST_PART, _SHORTEST_PART = 1 << 16, 1 << 13
_ALIGNED_LINES = 256


def multiply(placer: Placer, product: Product) -> None:
    for each in map(_oriented, _with_one_batch_axis(product)):
        part = _part_depth(each, placer.call.facts.units)
        if part < each.shape[DEPTH]:
            _multiply_in_parts(placer, each, part)
        else:
            _multiply_in_blocks(placer, each)


def _multiply_in_blocks(placer: Placer, product: Product) -> None:
    out = product.views[OUT]
    results = _LAUNCH_RESULTS if placer.stays(OUT, out) else BLOCK_BYTES // out.itemsize
    if placer.call.on_simd:
        results = min(results, _CPU_PRODUCTS // product.shape[DEPTH])
    for block in _blocks(
        product, results, most_lines(placer, product, A), most_lines(placer, product, B)
    ):
        with placer.placed(block) as placed:
            kernels.run(placer, placed)


def most_lines(placer: Placer, product: Product, k: int) -> int:
    """How many lines of a or b one launch may take."""
    if placer.stays(k, product.views[k]):
        return _LAUNCH_LINES
    return BLOCK_BYTES // max(product.shape[DEPTH], 512)  # A group repacks 512 bytes of a line.


def _blocks(product: Product, results: int, a_lines: int, b_lines: int) -> Iterator[Product]:
    batches, rows, columns, _ = product.shape
    rows = _aligned(rows, a_lines)
    columns = _aligned(columns, min(b_lines, results // min(rows, 4096)))
    rows = _aligned(rows, results // columns)
    # A launch spends as much on a thin matrix as on one of whole tiles.
    tall, wide = pieces_in(rows, FEW_ROWS) * FEW_ROWS, pieces_in(columns, 32) * 32
    batches = max(min(batches, results // (tall * wide), a_lines // tall, b_lines // wide), 1)
    axes, sizes = (BATCH, COLUMNS, ROWS), (batches, columns, rows)
    starts = (range(0, product.shape[axis], size) for axis, size in zip(axes, sizes, strict=True))
    for corner in itertools.product(*starts):
        block = product
        for axis, start, size in zip(axes, corner, sizes, strict=True):
            if size < product.shape[axis]:
                block = block.narrowed(axis, start, min(size, product.shape[axis] - start))
        yield block


def _aligned(extent: int, limit: int) -> int:
    """All of an extent if it is within the limit, and else a piece that keeps the rest aligned."""
    return extent if extent <= limit else max(limit - limit % _ALIGNED_LINES or limit, 1)


def _with_one_batch_axis(product: Product) -> Iterator[Product]:
    """Batch axes along which b stays the same join the rows, where the strides allow."""
    views, rank = product.views, len(product.shape) - 2
    if rank == 1:
        yield product._replace(views=[view.with_axis(0) for view in views])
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
        yield product._replace(
            views=[
                view.relaid(
                    (*each.shape, *row.shape, *view.shape[rank:]),
                    (*each.strides, *row.strides, *view.strides[rank:]),
                    sum(map(math.prod, zip(index, other.strides, strict=True))),
                )
                for view, each, row, other in zip(views, batch, rows, others, strict=True)
            ]
        )


def _longest_axis(space: Space) -> tuple[Space, Space]:
    """Once the axes are merged: the longest one, and the rest."""
    space = simplify(space)
    axes = range(space[OUT].ndim)
    longest = max(axes, key=space[OUT].shape.__getitem__)
    rest = [d for d in axes if d != longest]
    return [view.permuted([longest]) for view in space], [view.permuted(rest) for view in space]


def _oriented(product: Product) -> Product:
    """Kernels want the short side as rows, and else the result's neighbours as columns."""
    (_, rows, columns, _), strides = product.shape, product.views[OUT].strides
    if min(rows, columns) <= FEW_ROWS:
        return product.swapped() if columns < rows else product
    return product.swapped() if abs(strides[ROWS]) < abs(strides[COLUMNS]) else product


def _part_depth(product: Product, units: int) -> int:
    """The depth is cut where it is very long, or where the results alone cannot fill the device."""
    batches, rows, columns, depth = product.shape
    if depth < 4 * _SHORTEST_PART:
        return depth
    tiles = batches * pieces_in(rows, 64) * pieces_in(columns, 32)
    part = pieces_in(depth, pieces_in(units, tiles) * 128) * 128
    return min(max(part, _SHORTEST_PART), _LONGEST_PART)


def _multiply_in_parts(placer: Placer, product: Product, part: int) -> None:
    """The parts are a batch of plain sums, and a second kernel adds them and finds the scores."""
    depth = product.shape[DEPTH]
    count = pieces_in(depth, part)
    for block in _blocks(product, BLOCK_BYTES // (4 * count), _LAUNCH_LINES, _LAUNCH_LINES):
        sums = placer.room("parts", (count, *block.shape[:DEPTH]), "int32")
        for start, parts, extent in runs(depth, part):
            codes = [block.views[k].blocked(DEPTH, start, parts, extent) for k in (A, B)]
            codes = [view.permuted((3, 0, 1, 2, 4)) for view in codes]
            out = sums.narrowed(0, start // part, parts).with_axis(4, extent)
            views = [out, *codes, *[UNUSED.broadcast_to(out.shape)] * 4]
            for each in _with_one_batch_axis(Product("SUMS", views, extent)):
                _multiply_in_blocks(placer, each)

        stacked = sums.permuted((1, 2, 3, 0))
        out, _, _, *terms = (view.narrowed(DEPTH, 0, count) for view in block.views)
        views = [out, stacked, UNUSED.broadcast_to(stacked.shape), *terms]
        with placer.placed(block._replace(views=views)) as placed:
            groups = pieces_in(math.prod(block.shape[:DEPTH]), 64)
            launch(placer.call, "parts.c", placed, {"GROUP": 64}, groups, 64)
