"""Host memory for large results.

malloc maps a large block afresh each time, and the system then zeroes every page at its first use.
That takes a third of the time of a whole `quantize`, so the memory of the results that were dropped
last is used again.
"""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

SMALLEST = 8 << 20
LARGEST = 128 << 20
KEPT_BLOCKS = 2

# A collection may return a block at any moment, in any thread: only atomic steps touch this.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=KEPT_BLOCKS)


class _Tenant:
    """The base of an array, and so of every view of it. It dies with the last of them."""

    def __init__(self, block: NDArray[np.uint8]) -> None:
        self.__array_interface__ = block.__array_interface__
        self._block = block
        weakref.finalize(self, _idle.append, block).atexit = False


def host_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised memory of a size between SMALLEST and LARGEST."""
    for _ in range(KEPT_BLOCKS):
        try:
            block = _idle.popleft()
        except IndexError:
            break
        if block.size == size:
            return np.asarray(_Tenant(block))
        _idle.append(block)
    return np.asarray(_Tenant(np.empty(size, np.uint8)))


def release() -> None:
    _idle.clear()
