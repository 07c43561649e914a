"""The operands of a loop are views of one shape. Here their axes are merged and cut."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from xpu.core.view import View

Operands: TypeAlias = list[View]

MAX_PIECE_RANK = 10
_ALIGNED_RUN = 256  # pieces are cut at multiples of this, so that they stay aligned


def coalesce(operands: Operands, *, lead: int = 0, keep_last: bool = False) -> Operands:
    """The same elements on the fewest axes, in the memory order of the operand `lead`.

    At least one axis is left, besides the last one if that is to be kept as it is.
    """
    shape = operands[0].shape
    axes = [d for d in range(len(shape) - keep_last) if shape[d] != 1]
    axes.sort(key=lambda d: -abs(operands[lead].strides[d]))
    extents: list[int] = []
    strides: list[list[int]] = []
    for d in axes:
        inner = [view.strides[d] for view in operands]
        if strides and strides[-1] == [stride * shape[d] for stride in inner]:
            extents[-1] *= shape[d]
            strides[-1] = inner
        else:
            extents.append(shape[d])
            strides.append(inner)
    if not extents:
        extents, strides = [1], [[view.itemsize for view in operands]]
    if keep_last:
        extents.append(shape[-1])
        strides.append([view.strides[-1] for view in operands])
    return [view.relaid(extents, [row[k] for row in strides]) for k, view in enumerate(operands)]


def pieces(operands: Operands, limit: int, *, keep_last: bool = False) -> Iterator[Operands]:
    """Cut operands, outermost axis first, into pieces of at most `limit` elements.

    A last axis that is to be kept is never cut, whatever its extent.
    """
    extent, *inner_shape = operands[0].shape
    inner = math.prod(inner_shape)
    too_deep = len(inner_shape) >= MAX_PIECE_RANK
    if too_deep or (inner > limit and len(inner_shape) > keep_last):
        for index in range(extent):
            row = [view.narrowed(0, index, 1).permuted(range(1, view.ndim)) for view in operands]
            yield from pieces(row, limit, keep_last=keep_last)
    elif extent * inner <= limit:
        yield operands
    else:
        run = max(limit // inner, 1)
        if run > _ALIGNED_RUN:
            run -= run % _ALIGNED_RUN
        for cut in cuts(extent, run):
            yield [view.narrowed(0, *cut) for view in operands]


def cuts(extent: int, size: int) -> list[tuple[int, int]]:
    """The start and the extent of each piece of an axis."""
    if extent <= size:
        return [(0, extent)]
    extent, size = int(extent), int(size)
    return [(start, min(size, extent - start)) for start in range(0, extent, size)]


def runs(extent: int, size: int) -> Iterator[tuple[int, int, int]]:
    """An axis as (start, blocks, extent of each): the whole blocks, and then a short one."""
    blocks, rest = extent // size, extent % size
    if blocks:
        yield 0, blocks, size
    if rest:
        yield blocks * size, 1, rest


def blocks(operands: Operands, axis: int, size: int) -> Iterator[Operands]:
    """Split an axis in two: which block, and where in the block."""
    for run in runs(operands[0].shape[axis], size):
        yield [view.blocked(axis, *run) for view in operands]
