"""Bringing the operands of a product to where, and into the layout that, its kernel needs."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from xpu.arrays.view import Shape, View, dense_strides
from xpu.dtypes import CODES, SIZES
from xpu.products import repacking
from xpu.products.product import BATCH, COLUMNS, DEPTH, OUT, ROWS, A, B, Product
from xpu.runtime import sharing
from xpu.runtime.call import Call
from xpu.walks.elementwise import copy

_LINE_AXES = {A: (BATCH, ROWS, DEPTH), B: (BATCH, COLUMNS, DEPTH)}
_OPERANDS = 7


class Placer:
    """The scratch of one call. Blocks follow each other on one queue, so they can all share it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._rooms: dict[Hashable, View] = {}
        self._copies: dict[int, tuple[Hashable, View]] = {}  # each operand's last one
        self._to_repack: list[tuple[View, View]] = []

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
            return repacking.is_padded(lines)
        return lines.strides[2] == 1 or lines.shape[2] == 1 or (k == B and lines.strides[1] == 1)

    @contextmanager
    def placed(self, product: Product) -> Iterator[Product]:
        """The product as a kernel takes it. On leaving, its result goes home."""
        out, *inputs = product.views
        there = out.unbroadcast()
        if not (direct := self.stays(OUT, out)):
            there = self.room(OUT, there.shape, there.dtype, there.axis_order())
        views = [there, *(self._input(k, view) for k, view in enumerate(inputs, start=1))]
        if self._to_repack:
            repacking.repack(self.call, self._to_repack)
            self._to_repack = []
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
            lines = lines if repacking.is_padded(lines) else self._repacked(k, lines)
        return lines.with_axis(COLUMNS if k == A else ROWS)

    def dense(self, role: Hashable, view: View, order: Shape | None = None) -> View:
        """A copy in scratch."""
        there = self.room(role, view.shape, view.dtype, order or view.axis_order())
        copy(self.call, there, view)
        return there

    def _repacked(self, k: int, lines: View) -> View:
        batches, count, length = lines.shape
        there = self.room(("padded", k), (batches, count, repacking.pitch(length)), lines.dtype)
        self._to_repack.append((there, lines))
        return there.narrowed(2, 0, repacking.padded(length))


def _is_codes(k: int, view: View) -> bool:
    return k in _LINE_AXES and view.dtype in CODES
