"""A product to compute: the host's side of kernels_src/products/product.h."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpu.arrays.view import Memory, Shape, View, host_view
from xpu.backends.base import Boxes
from xpu.runtime.call import Call
from xpu.runtime.spaces import Space
from xpu.walks import layout

OUT, A, B = 0, 1, 2
A_TERMS, B_TERMS = (3, 4), (5, 6)
BATCH, ROWS, COLUMNS, DEPTH = range(4)

FEW_ROWS = 8  # Up to here, reading b is all the cost.


class Side(NamedTuple):
    """Lines of codes along the last axis, and terms that have one entry for each line."""

    codes: View
    first: View | None = None
    second: View | None = None


class Gather(NamedTuple):
    """For each batch, the runs of columns to visit."""

    lists: Memory
    listed: int
    run: int


class Product(NamedTuple):
    """Every operand is broadcast to (batches..., rows, columns, depth)."""

    form: str
    views: Space
    length: int  # the depth that the caller gave, before any padding or cutting
    run: int = 1
    gather: Gather | None = None

    @property
    def shape(self) -> Shape:
        return self.views[OUT].shape

    def narrowed(self, axis: int, start: int, extent: int) -> Product:
        return self._replace(views=[view.narrowed(axis, start, extent) for view in self.views])

    def swapped(self) -> Product:
        """Rows for columns. It must have one batch axis."""
        order = (BATCH, COLUMNS, ROWS, DEPTH)
        views = (self.views[k] for k in (OUT, B, A, *B_TERMS, *A_TERMS))
        return self._replace(views=[view.permuted(order) for view in views])

    def into(self, out: View) -> Product:
        """With another result, of the axes batch, rows and columns."""
        stretched = out.relaid(self.shape, (*out.strides, 0))
        return self._replace(views=[stretched, *self.views[1:]])


def product_of(form: str, out: View, a: Side, b: Side) -> Product:
    """`out[..., m, n]` from line m of `a` and line n of `b`. A term has a last axis of 1."""
    length = a.codes.shape[-1]
    shape = (*out.shape, max(length, 1))
    views = [out.with_axis(out.ndim)]
    for part, from_end in zip((a[0], b[0], *a[1:], *b[1:]), (1, 2, 1, 1, 2, 2), strict=True):
        if len(views) <= B:
            assert part is not None
            view = part if length else host_view("zero", np.zeros((1, 1), part.dtype))
        else:
            view = layout.by_value(part) if part else layout.UNUSED
            view = view.broadcast_to((1,) * (2 - view.ndim) + view.shape)
        views.append(view.with_axis(view.ndim - from_end))
    return Product(form, [view.broadcast_to(shape) for view in views], length)


def launch(
    call: Call,
    file: str,
    product: Product,
    defines: Mapping[str, int | str],
    groups: int,
    group: int,
    *,
    spare: Memory | None = None,
    parts: int = 1,
    boxes: Sequence[Boxes] = (),
    shared: int = 0,
) -> None:
    """Launch a kernel on a product that has one batch axis and is where kernels reach it."""
    views, gather = product.views, product.gather
    defines = {
        **defines,
        **layout.signs_of(views[A], views[B]),
        **{f"TYPE{k}": _type_of(view) for k, view in enumerate(views) if k not in (A, B)},
        "FORM": product.form,
        "RUN": product.run,
        "GATHERED": int(gather is not None),
    }
    shape = b"".join(
        struct.pack("5q", view.offset if view.constant is None else view.constant, *view.strides)
        for view in views
    )
    spare, *listing = gather or (spare, 0, 0)
    shape += struct.pack("8I", *product.shape, product.length % (1 << 32), *listing, parts)
    memories = [view.memory if view.constant is None else None for view in views]
    arguments = [*memories, spare, shape, *boxes]
    grid, block = (groups, 1, 1), (group, 1, 1)
    call.launch(f"products/{file}", "product", defines, grid, block, arguments, shared)


def _type_of(view: View) -> str:
    if view.constant is None:
        return layout.type_name(view)
    return "UNUSED" if view.memory is layout.UNUSED.memory else "CONSTANT"


def pieces_in(extent: int, piece: int) -> int:
    return -(-extent // piece)
