"""One result for each index, from up to three inputs that broadcast to it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from xpu.arrays.view import View, host_view
from xpu.runtime.call import Call
from xpu.runtime.spaces import Space, blocks, pieces, simplify
from xpu.walks import layout
from xpu.walks.layout import Body, Tiling

TILE = (128, 32)  # along the input's inner axis, and along the result's
_SHORTEST_TILED_AXIS = 16
_CACHE_LINE = 64
_NUMPY_PIECE = 1 << 16

_COPY = Body("copy.c", {}, lambda source: source)


def elementwise(call: Call, body: Body, result: View, *inputs: View) -> None:
    if not result.size:
        return
    if call.on_numpy:
        assert body.formula is not None
        space = simplify([view.broadcast_to(result.shape) for view in (result, *inputs)])
        for target, *sources in pieces(space, _NUMPY_PIECE):
            target.assign(body.formula(*(source.numpy() for source in sources)))
    else:
        space = simplify(layout.space_of(result.shape, [result, *map(layout.by_value, inputs)]))
        call.sweep(space, {0}, partial(_launch, call, body))


def copy(call: Call, target: View, source: View) -> None:
    """Copy bits between arrays whose elements have one size. The source broadcasts."""
    source = source.broadcast_to(target.shape)
    if target.itemsize == 8:  # Kernels move 32 bits at most, so these go as pairs.
        target, source = map(_as_word_pairs, (target, source))
    bits = f"uint{8 * target.itemsize}"
    elementwise(call, _COPY, target.retyped(bits), source.unbroadcast().retyped(bits))


def fill_with_zeros(call: Call, target: View) -> None:
    copy(call, target, host_view("zero", np.zeros((), f"u{target.itemsize}")))


def _as_word_pairs(view: View) -> View:
    low_word_first = view.relaid(view.shape, view.strides, 4 if view.swapped else 0)
    return low_word_first.retyped("uint32").with_axis(view.ndim, 2, -4 if view.swapped else 4)


def _launch(call: Call, body: Body, piece: Space) -> None:
    for space in _tiled(simplify(piece)):
        if call.on_simd:
            modes = [layout.cpu_mode(view) for view in space]
            layout.launch_cpu(call, body, "MAP", space, modes, granule=_CACHE_LINE)
        else:
            tiling = _tiling(call, space)
            modes = [layout.gpu_mode(view, tiling.width) for view in space]
            layout.launch_gpu(call, body, "MAP", space, modes, tiling)


def _lies_across(view: View) -> bool:
    return abs(view.strides[-1]) > _CACHE_LINE


def _tiled(space: Space) -> Iterator[Space]:
    """Reorder the walk into tiles if an input lies across the result, as a transpose does.

    Neighbouring threads then use the rest of each cache line before it is evicted.
    """
    shape, last = space[0].shape, space[0].ndim - 1
    crossing = [
        axis
        for view in space[1:]
        for axis in range(last)
        if _lies_across(view)
        and abs(view.strides[axis]) == view.itemsize
        and min(shape[axis], shape[last]) >= _SHORTEST_TILED_AXIS
    ]
    if not crossing:
        yield space
        return
    others = [d for d in range(last) if d != crossing[0]]
    space = [view.permuted([*others, crossing[0], last]) for view in space]
    rows = len(others)
    for strip in blocks(space, rows, TILE[0]):
        for tiles in blocks(strip, rows + 2, TILE[1]):
            order = [*range(rows + 1), rows + 2, rows + 1, rows + 3]
            yield [view.permuted(order) for view in tiles]


def _tiling(call: Call, space: Space) -> Tiling:
    """Chunks in which the widest of the streamed operands fills one access, or two."""
    group = min(128, call.facts.max_group)
    result, source = space[:2]
    width = layout.VECTOR_BYTES // min(max(result.itemsize, source.itemsize), 4)

    def modes(width: int) -> list[str]:
        return [layout.gpu_mode(view, width) for view in space]

    scattered = "SCATTERED" in modes(width)
    if modes(width)[0] not in ("DENSE", "ADJACENT") or (scattered and result.ndim > 4):
        return Tiling(1, 8, group)  # Single elements at least keep a warp's stores together.
    # Narrowing makes stores short. Longer ones pay most where the source is read across its rows.
    widest = layout.VECTOR_BYTES // result.itemsize
    wider = widest if _lies_across(source) else min(2 * width, widest)
    if wider > width and modes(wider) == modes(width):
        return Tiling(wider, 2 if scattered else 1, group)
    return Tiling(width, 2, group)
