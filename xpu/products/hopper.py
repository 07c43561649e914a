"""The sizes for kernels_src/products/hopper/product.c: list them, prune them, and cost them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from xpu.arrays.view import Shape
from xpu.backends.base import Boxes
from xpu.products.product import COLUMNS, OUT, ROWS, A, B, Product, launch, pieces_in
from xpu.runtime.call import Call
from xpu.walks.layout import VECTOR_BYTES

RUNS = (32, 64, 128, 256)

_WIDTHS = (8, 16, 32, 48, 64, 96, 112, 128, 160, 192, 208, 224, 256)
_STEP = 128  # bytes of a line in one stage
_SHARED_BYTES = 227 << 10
_CONSUMER_BYTES = 14 << 10  # its strips and terms
_BARRIER_BYTES = 1 << 10
_MAX_STAGES = 32

# Bytes in a clock: from L2 to all multiprocessors, into one of them, and out of one.
_L2_RATE, _LOAD_RATE, _STORE_RATE = 5800, 48, 32
_TILE_CLOCKS, _CLUSTER_CLOCKS, _STEP_CLOCKS = 800, 1000, 150


class Tile(NamedTuple):
    rows: int
    columns: int
    down: int = 1  # groups in a cluster, one above the other
    across: int = 1

    @property
    def consumers(self) -> int:
        return pieces_in(self.rows, 64)

    def number_in(self, shape: Shape) -> int:
        down = pieces_in(shape[ROWS], self.rows * self.down) * self.down
        return shape[0] * down * pieces_in(shape[COLUMNS], self.columns * self.across) * self.across


def candidates(product: Product) -> Iterator[Tile]:
    _, rows, columns, _ = product.shape
    heights = [height for height in (16, 32, 64) if rows <= height][:1] or [64, 128]
    widths = _WIDTHS if product.run == 1 else _WIDTHS[-1:]
    for height, width in itertools.product(heights, widths):
        yield Tile(height, width)
        if rows > height and width % 16 == 0:
            yield Tile(height, width, down=2)
        if columns > width and height >= 64:
            yield Tile(height, width, across=2)


def _clocks(tile: Tile, product: Product, units: int) -> float:
    """A step takes as long as the slowest of the tensor cores, shared memory and the loads."""
    count, lines = tile.number_in(product.shape), tile.rows + tile.columns
    fetched = (tile.rows / tile.across + tile.columns / tile.down) * _STEP
    step = max(
        tile.consumers * 2 * tile.columns,
        tile.consumers * (64 + tile.columns) + lines,
        fetched * min(count, units) / _L2_RATE,
        lines * _STEP / _LOAD_RATE,
        _STEP_CLOCKS,
    )
    stores = tile.rows * tile.columns * product.views[OUT].itemsize / product.run / _STORE_RATE
    each = pieces_in(product.shape[-1], _STEP) * step + stores + _TILE_CLOCKS
    return pieces_in(count, units) * each + _CLUSTER_CLOCKS * (tile.down * tile.across > 1)


def choose(product: Product, units: int) -> Tile:
    return min(candidates(product), key=lambda tile: _clocks(tile, product, units))


def run(call: Call, product: Product) -> None:
    tile = choose(product, call.facts.units)
    stage_bytes = (tile.rows + tile.columns) * _STEP
    other_bytes = tile.consumers * _CONSUMER_BYTES + _BARRIER_BYTES
    stages = min((_SHARED_BYTES - other_bytes) // stage_bytes, _MAX_STAGES)
    shared = stages * stage_bytes + other_bytes
    defines = {
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "CLUSTER_DOWN": tile.down,
        "CLUSTER_ACROSS": tile.across,
        "STAGES": stages,
        "PREFETCHED": stages,
        "SHARED_BYTES": shared,
        "ALIGNED": int(_has_aligned_rows(product)),
    }
    boxes = (
        _boxes(product, A, ROWS, tile.rows // tile.across),
        _boxes(product, B, COLUMNS, tile.columns // tile.down),
    )
    cluster = tile.down * tile.across
    groups = min(tile.number_in(product.shape), call.facts.units // cluster * cluster)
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
    view = product.views[k]
    count, depth = view.shape[axis], view.shape[-1]
    pitch = view.strides[axis] if count > 1 else depth
    batches = view.shape[0] if view.strides[0] else 1
    strides = view.strides[0] if batches > 1 else count * pitch, pitch
    return Boxes(k, view.offset, (batches, count, depth), strides, lines)
