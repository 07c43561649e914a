"""The sizes for kernels_src/products/hopper/product.c: list them, prune them, and cost them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from xpu.arrays.view import Shape
from xpu.backends.base import Boxes
from xpu.products.product import BATCH, COLUMNS, DEPTH, OUT, ROWS, A, B, Product, launch, pieces_in
from xpu.runtime.call import Call
from xpu.walks.layout import VECTOR_BYTES

RUNS = (32, 64, 128, 256)

_WIDTHS = (16, 32, 48, 64, 96, 112, 128, 160, 192, 208, 224, 256)
_STEP = 128  # bytes of a line in one copy
_SHARED_BYTES = 227 << 10
_CONSUMER_BYTES = 14 << 10  # its strips and terms
_BARRIER_BYTES = 1 << 10
_MAX_STAGES = 32

# Bytes in a clock: from L2 to all multiprocessors, into one of them, and out of one.
_L2_RATE, _LOAD_RATE, _STORE_RATE = 5800, 48, 32
_TILE_CLOCKS, _CLUSTER_CLOCKS, _STEP_CLOCKS = 800, 2000, 150


class Tile(NamedTuple):
    rows: int
    columns: int
    cluster: int = 1  # groups that share their columns, one above the other

    @property
    def consumers(self) -> int:
        return pieces_in(self.rows, 64)

    @property
    def lines(self) -> int:
        return self.rows + self.columns

    def number_in(self, shape: Shape) -> int:
        down = pieces_in(shape[ROWS], self.rows * self.cluster) * self.cluster
        return shape[0] * down * pieces_in(shape[COLUMNS], self.columns)

    def steps(self, depth: int) -> int:
        """In one stage. A small tile would spend most of a single step at the barriers."""
        fitting = (n for n in (4, 2) if n * self.lines <= 384 and 4 * n * _STEP <= depth)
        return next(fitting, 1) if self.cluster == 1 else 1


def candidates(product: Product) -> Iterator[Tile]:
    rows = product.shape[ROWS]
    heights = [height for height in (16, 32, 64) if rows <= height][:1] or [64, 128]
    widths = _WIDTHS if product.run == 1 else _WIDTHS[-1:]
    for height, width in itertools.product(heights, widths):
        yield Tile(height, width)
        if rows > height:
            yield Tile(height, width, cluster=2)


def _clocks(tile: Tile, product: Product, units: int) -> float:
    """A step takes as long as the slowest of the tensor cores, shared memory and the loads."""
    count, depth = tile.number_in(product.shape), product.shape[DEPTH]
    fetched = (tile.rows + tile.columns / tile.cluster) * _STEP
    step = max(
        tile.consumers * 2 * tile.columns,
        tile.consumers * (64 + tile.columns) + tile.lines,
        fetched * min(count, units) / _L2_RATE,
        tile.lines * _STEP / _LOAD_RATE,
        _STEP_CLOCKS,
    )
    stores = tile.rows * tile.columns * product.views[OUT].itemsize / product.run / _STORE_RATE
    each = pieces_in(depth, _STEP) * step + stores + _TILE_CLOCKS
    return pieces_in(count, units) * each + _CLUSTER_CLOCKS * (tile.cluster > 1)


def choose(product: Product, units: int) -> Tile:
    return min(candidates(product), key=lambda tile: _clocks(tile, product, units))


def run(call: Call, product: Product) -> None:
    tile, out = choose(product, call.facts.units), product.views[OUT]
    steps = tile.steps(product.shape[DEPTH])
    stage_bytes = tile.lines * steps * _STEP
    other_bytes = tile.consumers * _CONSUMER_BYTES + _BARRIER_BYTES
    stages = min((_SHARED_BYTES - other_bytes) // stage_bytes, _MAX_STAGES)
    shared = stages * stage_bytes + other_bytes
    defines = {
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "CLUSTER": tile.cluster,
        "STEPS": steps,
        "STAGES": stages,
        "SHARED_BYTES": shared,
        "ADJACENT": int(out.strides[COLUMNS] == out.itemsize),
        "ALIGNED": int(_has_aligned_rows(product)),
    }
    boxes = (
        _boxes(product, A, ROWS, tile.rows),
        _boxes(product, B, COLUMNS, tile.columns // tile.cluster),
    )
    groups = min(tile.number_in(product.shape), call.facts.units // tile.cluster * tile.cluster)
    group = 128 * (tile.consumers + 1)
    launch(call, "hopper/product.c", product, defines, groups, group, boxes=boxes, shared=shared)


def _has_aligned_rows(product: Product) -> bool:
    out = product.views[OUT]
    return (
        product.run == 1
        and out.strides[COLUMNS] == out.itemsize
        and out.shape[COLUMNS] * out.itemsize % VECTOR_BYTES == 0
        and out.narrowed(COLUMNS, 0, 1).is_aligned(VECTOR_BYTES)
    )


def _boxes(product: Product, k: int, axis: int, lines: int) -> Boxes:
    """The axes go by their strides. `place_of` in the kernel orders its coordinates alike."""
    view = product.views[k]
    batches, count, depth = view.shape[BATCH], view.shape[axis], view.shape[DEPTH]
    batch_stride, pitch = view.strides[BATCH], view.strides[axis] if count > 1 else depth
    if 0 < batch_stride < pitch:
        return Boxes(
            k, view.offset, (depth, batches, count), (batch_stride, pitch), (_STEP, 1, lines)
        )
    shape = depth, count, batches if batch_stride else 1
    return Boxes(k, view.offset, shape, (pitch, batch_stride or count * pitch), (_STEP, lines, 1))
