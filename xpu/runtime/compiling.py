"""Kernels that compile side by side, while their program is still being planned."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from xpu.backends import host

_USUAL_MAX = 8  # Each compiler takes some hundreds of megabytes.


def _max_at_once() -> int:
    return host.count_from_environment("XPU_COMPILERS", 64) or min(host.usable_cores(), _USUAL_MAX)


class Compiles:
    """The binaries that are being made, or that wait to be loaded."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[bytes]] = {}
        self._max_at_once = _max_at_once()
        self._turns = threading.Semaphore(self._max_at_once)

    def start(self, key: Hashable, make: Callable[[], bytes]) -> Future[bytes]:
        """Run `make`, unless that key has been started already."""
        new: Future[bytes] = Future()
        future = self._futures.setdefault(key, new)
        if future is not new:
            return future
        if self._max_at_once == 1:
            self._run(key, make, future)
            future.result()  # An error, or Ctrl-C, ends the call at once.
            return future
        try:
            threading.Thread(target=self._run, args=(key, make, future), name="xpu").start()
        except RuntimeError:  # Python is exiting, or has no memory for a thread.
            self._run(key, make, future)
        except BaseException:
            self.forget(key)
            raise
        return future

    def forget(self, key: Hashable) -> None:
        self._futures.pop(key, None)

    def _run(self, key: Hashable, make: Callable[[], bytes], future: Future[bytes]) -> None:
        try:
            with self._turns:
                future.set_result(make())
        except BaseException as error:
            self.forget(key)  # The next call tries again.
            future.set_exception(error)
