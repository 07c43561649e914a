"""Device memory that xpu allocates itself. Drivers take long to allocate, so some is kept."""

import contextlib
import os
import threading
import weakref
from dataclasses import dataclass

from xpu.backends.base import Handle, Hardware
from xpu.errors import DeviceError

KEPT_FRACTION = 1 / 64  # of the device's memory
KEPT_BLOCKS = 64
GRANULE = 512


@dataclass(eq=False)
class Block:
    handle: Handle
    address: int
    size: int
    lent: bool = False  # work on somebody else's stream may still be using it


class Lease:
    """The use of a block. When the last reference to the lease goes, the block returns."""

    def __init__(self, block: Block) -> None:
        self.block = block


class Pool:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._process = os.getpid()
        self._idle: list[Block] = []  # oldest first
        self._lock = threading.RLock()  # a collection may return a block at any moment

    def take(self, size: int) -> Lease:
        size = max(-(-size // GRANULE), 1) * GRANULE
        with self._lock:
            block = next((b for b in reversed(list(self._idle)) if b.size == size), None)
            if block in self._idle:
                self._idle.remove(block)
            else:
                block = None
        if block is None:
            block = self._allocate(size)
        self._reclaim(block)
        lease = Lease(block)
        weakref.finalize(lease, self._give_back, block).atexit = False  # type: ignore[misc, unused-ignore]
        return lease

    def _allocate(self, size: int) -> Block:
        facts = self._hardware.facts
        if size > facts.max_allocation:
            raise DeviceError(
                f"{facts.name} allocates at most {facts.max_allocation} bytes at once, not {size}; "
                "keep the array on the host, and ops will take it in pieces"
            )
        try:
            return Block(*self._hardware.allocate(size), size)
        except DeviceError:
            self._trim(0)
            return Block(*self._hardware.allocate(size), size)

    def _reclaim(self, block: Block) -> None:
        if block.lent:
            self._hardware.synchronize()
            block.lent = False

    def _give_back(self, block: Block) -> None:
        if os.getpid() != self._process:
            return
        limit = int(self._hardware.facts.memory * KEPT_FRACTION)
        with self._lock:
            self._idle.insert(0 if block.size > limit else len(self._idle), block)
        with contextlib.suppress(DeviceError):  # a failed device reports at the next call
            self._trim(limit)

    def _trim(self, limit: int) -> None:
        with self._lock:
            while len(self._idle) > KEPT_BLOCKS or sum(b.size for b in self._idle) > limit:
                block = self._idle.pop(0)
                previous = self._hardware.enter()
                try:
                    self._reclaim(block)
                    self._hardware.free(block.handle)
                finally:
                    self._hardware.leave(previous)
