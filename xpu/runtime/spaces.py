"""A space is a list of views of one shape: the operands of a kernel, index for index."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from xpu.arrays.view import View

Space: TypeAlias = list[View]
Work: TypeAlias = Callable[[Space], None]

MAX_PIECE_RANK = 10
_ALIGNED_RUN = 256  # pieces are cut at multiples of this, so that they stay aligned


def hosted_in(space: Space) -> list[int]:
    """The positions of the views that kernels need from the host's memory."""
    return [k for k, view in enumerate(space) if view.on_host and view.constant is None]


def simplify(space: Space, *, lead: int = 0, keep_last: bool = False) -> Space:
    """The same elements on the fewest axes, in the memory order of the operand `lead`.

    At least one axis is left, besides the last one if that is to be kept as it is.
    """
    shape = space[0].shape
    axes = [d for d in range(len(shape) - keep_last) if shape[d] != 1]
    axes.sort(key=lambda d: -abs(space[lead].strides[d]))
    extents: list[int] = []
    strides: list[list[int]] = []
    for d in axes:
        inner = [view.strides[d] for view in space]
        if strides and strides[-1] == [stride * shape[d] for stride in inner]:
            extents[-1] *= shape[d]
            strides[-1] = inner
        else:
            extents.append(shape[d])
            strides.append(inner)
    if not extents:
        extents, strides = [1], [[view.itemsize for view in space]]
    if keep_last:
        extents.append(shape[-1])
        strides.append([view.strides[-1] for view in space])
    return [view.relaid(extents, [row[k] for row in strides]) for k, view in enumerate(space)]


def pieces(space: Space, limit: int, *, keep_last: bool = False) -> Iterator[Space]:
    """Cut a space, outermost axis first, into pieces of at most `limit` elements.

    A last axis that is to be kept is never cut, whatever its extent.
    """
    extent, *inner_shape = space[0].shape
    inner = math.prod(inner_shape)
    too_deep = len(inner_shape) >= MAX_PIECE_RANK
    if too_deep or (inner > limit and len(inner_shape) > keep_last):
        for index in range(extent):
            row = [view.narrowed(0, index, 1).permuted(range(1, view.ndim)) for view in space]
            yield from pieces(row, limit, keep_last=keep_last)
    elif extent * inner <= limit:
        yield space
    else:
        run = max(limit // inner, 1)
        if run > _ALIGNED_RUN:
            run -= run % _ALIGNED_RUN
        for start in range(0, extent, run):
            yield [view.narrowed(0, start, min(run, extent - start)) for view in space]


def runs(extent: int, size: int) -> Iterator[tuple[int, int, int]]:
    """An axis as (start, blocks, extent of each): the whole blocks, and then a short one."""
    blocks, rest = divmod(extent, size)
    if blocks:
        yield 0, blocks, size
    if rest:
        yield blocks * size, 1, rest


def blocks(space: Space, axis: int, size: int) -> Iterator[Space]:
    """Split an axis in two: which block, and where in the block."""
    for run in runs(space[0].shape[axis], size):
        yield [view.blocked(axis, *run) for view in space]
