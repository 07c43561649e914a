"""Host arrays on a device with memory of its own: taken in pieces through pinned memory.

Pieces rotate through a few slots. While the device computes one, the next is being uploaded and
the host is filling a third, so an array may be far larger than the device.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xpu.arrays.view import Memory, View, dense_strides, host_view
from xpu.backends.base import Event, Hardware, Queue
from xpu.runtime.spaces import Space, Work, hosted_in, pieces

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

SLOTS = 3
SLOT_BYTES = 32 << 20
_ALIGNMENT = 256
_BYTES_PER_THREAD = 2 << 20
_MAX_THREADS = 8

Copy = tuple[NDArray[Any], NDArray[Any]]  # target, source


class _Slot:
    def __init__(self, hardware: Hardware) -> None:
        self.pinned = hardware.pin(SLOT_BYTES)
        self.host = host_view("pinned memory", self.pinned).memory
        handle, address = hardware.allocate(SLOT_BYTES)
        self.device = Memory(address, None, handle)


class Stage:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._slots: list[_Slot] = []
        self._lock = threading.Lock()

    def sweep(
        self, queue: Queue, space: Space, written: Collection[int], work: Work, keep_last: bool
    ) -> None:
        """Run `work` on every piece. Host operands are either read or written, never both."""
        hosted = hosted_in(space)
        limit = (SLOT_BYTES - len(hosted) * _ALIGNMENT) // sum(space[k].itemsize for k in hosted)
        uploads = self._hardware.copy_queue()
        pending: deque[tuple[Event, list[Copy]]] = deque()

        def retire() -> None:
            done, results = pending.popleft()
            queue.wait(done)
            for target, source in results:
                _copy(target, source)

        with self._lock:
            try:
                turns = itertools.cycle(range(SLOTS))
                for piece in pieces(space, limit, keep_last=keep_last):
                    if len(pending) == SLOTS:
                        retire()
                    slot = self._slot(next(turns))
                    results = _submit(slot, uploads, queue, piece, hosted, written, work)
                    pending.append((queue.mark(), results))
                while pending:
                    retire()
            finally:  # The slots go to the next call only when the device has let go of them.
                uploads.wait()
                queue.wait()

    def _slot(self, index: int) -> _Slot:
        if index == len(self._slots):
            self._slots.append(_Slot(self._hardware))
        return self._slots[index]


def _submit(
    slot: _Slot,
    uploads: Queue,
    queue: Queue,
    piece: Space,
    hosted: list[int],
    written: Collection[int],
    work: Work,
) -> list[Copy]:
    """Queue one piece, and return the copies that bring its results home once it is done."""
    views, results = list(piece), []
    inputs_end = end = 0
    for k in sorted(hosted, key=written.__contains__):
        view = piece[k].unbroadcast()
        strides = dense_strides(view.shape, view.itemsize, view.axis_order())
        pinned = View(slot.host, end, view.shape, strides, view.dtype).raw()
        assert end + pinned.nbytes <= slot.pinned.size, "a last axis that is kept must fit a slot"
        views[k] = View(slot.device, end, view.shape, strides, view.dtype)
        views[k] = views[k].broadcast_to(piece[k].shape)
        end += -(-pinned.nbytes // _ALIGNMENT) * _ALIGNMENT
        if k in written:
            results.append((view.raw(), pinned))
        else:
            _copy(pinned, view.raw())
            inputs_end = end
    if inputs_end:
        uploads.upload(slot.device.handle, 0, slot.pinned[:inputs_end])
        queue.follow(uploads.mark())
    work(views)
    if results:
        queue.download(slot.pinned[inputs_end:end], slot.device.handle, inputs_end)
    return results


@functools.cache
def _copiers() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MAX_THREADS, "xpu-copy")


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """np.copyto on several threads: one core moves far less than the bus to a GPU does."""
    threads = min(target.nbytes // _BYTES_PER_THREAD, _MAX_THREADS, os.cpu_count() or 1)
    if threads < 2:
        np.copyto(target, source)
        return
    long_axes = [d for d in range(target.ndim) if target.shape[d] >= threads] or [0]
    axis = max(long_axes, key=lambda d: abs(target.strides[d]))
    parts = (np.array_split(array, threads, axis) for array in (target, source))
    list(_copiers().map(np.copyto, *parts))
