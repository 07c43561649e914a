"""Host arrays on a device that works in host memory: used in place wherever they can be."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from xpu.arrays.numpy_kind import host_empty
from xpu.arrays.view import Memory, View, bytes_at
from xpu.backends.base import Hardware, Queue
from xpu.runtime.spaces import Space, Work, hosted_in, pieces

PIECE = 1 << 26  # elements; short enough for Ctrl-C to be prompt
COPIED_PIECE = 1 << 20


def _is_native(view: View) -> bool:
    return not view.swapped and view.is_aligned(view.itemsize)


def _widest(hardware: Hardware, operands: int) -> int:
    return (
        hardware.facts.max_allocation // operands - hardware.share_alignment
    )  # spans may be joined


def can_share(hardware: Hardware, view: View, operands: int) -> bool:
    low, high = view.span()
    return _is_native(view) and high - low <= _widest(hardware, operands)


@contextmanager
def shared(
    hardware: Hardware, queue: Queue, space: Space, written: Collection[int]
) -> Iterator[Space]:
    """The same views with device handles. On leaving, it waits for the kernels that use them."""
    views = list(space)
    hosted = hosted_in(space)
    try:
        outputs = _share(hardware, views, hosted, written)
        yield views
        for memory in outputs:
            queue.publish(memory.handle)
    finally:
        if hosted:
            queue.wait()


def sweep(
    hardware: Hardware,
    queue: Queue,
    space: Space,
    written: Collection[int],
    work: Work,
    keep_last: bool,
) -> None:
    hosted = hosted_in(space)
    widest = _widest(hardware, len(space))
    limit = PIECE if all(_is_native(space[k]) for k in hosted) else COPIED_PIECE
    for piece in pieces(space, min(limit, widest // 8), keep_last=keep_last):
        views, copies = list(piece), {}
        for k in hosted:
            if not can_share(hardware, piece[k], len(space)):
                distinct = piece[k].unbroadcast()
                copies[k] = host_empty(distinct.shape, distinct.dtype, distinct.axis_order())
                np.copyto(copies[k].raw(), distinct.raw())
                views[k] = copies[k].broadcast_to(piece[k].shape)
        with shared(hardware, queue, views, written) as reached:
            work(reached)
        for k in copies.keys() & written:
            np.copyto(piece[k].unbroadcast().raw(), copies[k].raw())


def _share(
    hardware: Hardware, views: Space, hosted: list[int], written: Collection[int]
) -> list[Memory]:
    """Point the hosted views at device handles, and return the memories that will be written.

    Drivers leave overlapping shared regions undefined, so views that overlap get one handle.
    """
    regions: list[tuple[int, int, list[int]]] = []
    for (low, high), k in sorted((views[k].span(), k) for k in hosted):
        low -= low % hardware.share_alignment  # This stays within the page.
        if regions and low < regions[-1][1]:
            first, last, members = regions[-1]
            regions[-1] = first, max(last, high), [*members, k]
        else:
            regions.append((low, high, [k]))

    outputs = []
    for low, high, members in regions:
        writable = any(k in written for k in members)
        memory = Memory(low, [views[k].memory for k in members], writable=writable)
        memory.handle = hardware.share(bytes_at(low, high - low, memory.owner, writable), writable)
        for k in members:
            view = views[k]
            views[k] = View(memory, view.address - low, view.shape, view.strides, view.dtype)
        if writable:
            outputs.append(memory)
    return outputs
