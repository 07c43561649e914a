"""Device memory that xpu allocates itself. Drivers take long to allocate, so some is kept.

Work on these blocks is queued on xpu's own stream, so one can be handed out again at once.
"""

import contextlib
import os
import sys
import threading
from dataclasses import dataclass

from xpu.backends.base import Driver
from xpu.core.errors import DeviceError
from xpu.core.integers import round_up

KEPT_FRACTION = 1 / 64  # of the device's memory
KEPT_BLOCKS = 64
GRANULE = 512


@dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    lent: bool = False  # work on somebody else's stream may still be using it


class Lease:
    """The use of a block. When the last reference to the lease goes, the block returns."""

    __slots__ = ("_pool", "block")

    def __init__(self, pool: "Pool", block: Block) -> None:
        self._pool, self.block = pool, block

    def __del__(self, is_exiting: object = sys.is_finalizing) -> None:
        if not is_exiting():  # type: ignore[operator]
            self._pool.give_back(self.block)


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._process = driver, os.getpid()
        self._limit = int(driver.info.memory * KEPT_FRACTION)
        self._idle: dict[Block, None] = {}  # oldest first
        self._idle_bytes = 0
        self._lock = threading.RLock()  # a collection may return a block at any moment

    def take(self, size: int) -> Lease:
        # Eight sizes to an octave, so that a block also serves the lengths near its own.
        coarse = round_up(size, 1 << max(size.bit_length() - 4, 0))
        is_kept = coarse <= min(self._limit, self._driver.info.max_allocation)
        size = round_up(max(coarse if is_kept else size, 1), GRANULE)
        with self._lock:
            block = next((b for b in reversed([*self._idle]) if b.size == size), None)
            if block in self._idle:
                self._remove(block)
                if not block.lent:
                    return Lease(self, block)
            else:
                block = None
        with self._driver.current():
            block = block or self._allocate(size)
            if block.lent:
                self._driver.synchronize()
                block.lent = False
        return Lease(self, block)

    def _allocate(self, size: int) -> Block:
        info = self._driver.info
        if size > info.max_allocation:
            raise DeviceError(
                f"{info.name} allocates at most {info.max_allocation} bytes at once, not {size}; "
                "keep the array on the host, and ops will take it in pieces"
            )
        try:
            return Block(self._driver.allocate(size), size)
        except DeviceError:
            self._trim(0)
            return Block(self._driver.allocate(size), size)

    def give_back(self, block: Block) -> None:
        if os.getpid() != self._process:
            return
        with (
            contextlib.suppress(DeviceError),
            self._lock,
        ):  # A failed device says so at its next call.
            if block.size > self._limit:
                self._free(block)
            else:
                self._idle[block] = None
                self._idle_bytes += block.size
                self._trim(self._limit)

    def _remove(self, block: Block) -> Block:
        del self._idle[block]
        self._idle_bytes -= block.size
        return block

    def _trim(self, limit: int) -> None:
        with self._lock:
            while len(self._idle) > KEPT_BLOCKS or self._idle_bytes > limit:
                self._free(self._remove(next(iter(self._idle))))

    def _free(self, block: Block) -> None:
        with self._driver.current():
            self._driver.synchronize(None if block.lent else self._driver.stream)
            self._driver.free(block.address)
