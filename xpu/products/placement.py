"""Bringing the operands of a product to where, and into the layout that, its kernel needs."""

import math
import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from xpu.arrays.view import Shape, View, dense_strides
from xpu.dtypes import CODES, SIZES
from xpu.products.product import BATCH, COLUMNS, DEPTH, OUT, ROWS, A, B, Product, pieces_in
from xpu.runtime import sharing
from xpu.runtime.call import Call
from xpu.walks.elementwise import copy
from xpu.walks.layout import VECTOR_BYTES

_LINE_AXES = {A: (BATCH, ROWS, DEPTH), B: (BATCH, COLUMNS, DEPTH)}
_OPERANDS = 7
_LINE = 128  # bytes in a GPU's cache line. Long lines start at one, or each fetch would take two.
_LONGEST_STRIDE = 1 << 40  # that a tensor map takes


class Placer:
    """The scratch of one call. Blocks follow each other on one queue, so they can all share it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._rooms: dict[Hashable, View] = {}
        self._copies: dict[int, tuple[Hashable, View]] = {}  # each operand's last one

    def room(self, role: Hashable, shape: Shape, dtype: str, order: Shape | None = None) -> View:
        """Scratch that lasts until the same role is asked for again."""
        size = math.prod(shape) * SIZES[dtype]
        if role not in self._rooms or self._rooms[role].size < size:
            self._rooms[role] = self.call.scratch((size,), "uint8", (0,))
        strides = dense_strides(shape, SIZES[dtype], order)
        return self._rooms[role].retyped(dtype).relaid(shape, strides)

    def stays(self, k: int, view: View) -> bool:
        """Whether kernels use operand k where it is."""
        if view.on_host and view.constant is None:
            if not (self.call.on_simd and self.call.reaches(view)):
                return False
            if not sharing.can_share(self.call.site.hardware, view, _OPERANDS):
                return False
        if not _is_codes(k, view):
            return True
        lines = view.permuted(_LINE_AXES[k])
        if not self.call.on_simd:
            return _is_padded(lines)
        return lines.strides[2] == 1 or lines.shape[2] == 1 or (k == B and lines.strides[1] == 1)

    @contextmanager
    def placed(self, product: Product) -> Iterator[Product]:
        """The product as a kernel takes it. On leaving, its result goes home."""
        out, *inputs = product.views
        there = out.unbroadcast()
        if not (direct := self.stays(OUT, out)):
            there = self.room(OUT, there.shape, there.dtype, there.axis_order())
        views = [there, *(self._input(k, view) for k, view in enumerate(inputs, start=1))]
        shape = (*product.shape[:DEPTH], views[A].shape[DEPTH])
        views = [view.unbroadcast().broadcast_to(shape) for view in views]
        with sharing.shared(self.call.site.hardware, self.call.queue, views, {OUT}) as reached:
            yield product._replace(views=reached)
        if not direct:
            copy(self.call, out.unbroadcast(), there)

    def _input(self, k: int, view: View) -> View:
        if self.stays(k, view):
            return view
        key = view.address, view.shape, view.strides, view.dtype
        rewritten = any(view.memory is room.memory for room in self._rooms.values())
        if rewritten or self._copies.get(k, (None,))[0] != key:
            self._copies[k] = key, self._copy(k, view)
        return self._copies[k][1]

    def _copy(self, k: int, view: View) -> View:
        if not _is_codes(k, view):
            return self.dense(k, view.unbroadcast())
        lines = view.permuted(_LINE_AXES[k])
        if not lines.strides[0]:
            lines = lines.narrowed(0, 0, 1)
        if self.call.on_simd:
            lines = self.dense(k, lines, (0, 1, 2))
        else:
            lines = self.dense(k, lines) if lines.on_host else lines
            lines = lines if _is_padded(lines) else self._repacked(k, lines)
        return lines.with_axis(COLUMNS if k == A else ROWS)

    def dense(self, role: Hashable, view: View, order: Shape | None = None) -> View:
        """A copy in scratch."""
        there = self.room(role, view.shape, view.dtype, order or view.axis_order())
        copy(self.call, there, view)
        return there

    def _repacked(self, k: int, lines: View) -> View:
        batches, count, length = lines.shape
        padded = pieces_in(length, VECTOR_BYTES) * VECTOR_BYTES
        pitch = padded if padded < 4 * _LINE else pieces_in(length, _LINE) * _LINE
        there = self.room(("padded", k), (batches, count, pitch), lines.dtype)
        kind = "ALONG" if lines.strides[2] == 1 else "ACROSS" if lines.strides[1] == 1 else "APART"
        starts = lines.narrowed(1 if kind == "ACROSS" else 2, 0, 1)
        group = 256 if self.call.facts.max_group >= 256 else 64
        wide = 32 if kind == "ALONG" else 8
        down, along = pieces_in(count, 4 * group // wide), pieces_in(pitch, VECTOR_BYTES * wide)
        sizes = count, length, pitch, down, along, 0
        source = struct.pack("4q6I", lines.offset, *lines.strides, *sizes)
        defines: dict[str, int | str] = {"LAYOUT": kind, "GROUP": group}
        defines["WORD_ALIGNED"] = int(starts.is_aligned(4))
        grid, arguments = (batches * down * along, 1, 1), [there.memory, lines.memory, source]
        self.call.launch("products/repack.c", "repack", defines, grid, (group, 1, 1), arguments)  # type: ignore[arg-type]
        return there.narrowed(2, 0, padded)


def _is_codes(k: int, view: View) -> bool:
    return k in _LINE_AXES and view.dtype in CODES


def _is_padded(lines: View) -> bool:
    """Whether a GPU can read the lines in whole, aligned chunks of 16 bytes."""
    (batches, count, length), (batch_stride, pitch, step) = lines.shape, lines.strides
    return (
        step == 1
        and length % VECTOR_BYTES == 0
        and lines.narrowed(2, 0, 1).is_aligned(VECTOR_BYTES)
        and (count == 1 or length <= pitch < _LONGEST_STRIDE)
        and (batches == 1 or 0 <= batch_stride < _LONGEST_STRIDE)
    )
