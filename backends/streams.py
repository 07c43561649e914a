"""A device with pointers, streams and events: what CUDA and HIP have in common."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from xpu.backends.base import Hardware, HostBytes, Queue, Relaunch, Shape3
from xpu.backends.parameters import Parameters

Call: TypeAlias = Callable[..., tuple[Any, ...]]  # gives a status, then what it has made


@dataclass(frozen=True)
class Driver:
    """A vendor's calls. Both vendors take the same arguments, with integers for addresses."""

    checked: Callable[[tuple[Any, ...]], Any]  # what a call has made, or a DeviceError
    load_module: Call
    get_function: Call
    allocate: Call
    free: Call
    allocate_pinned: Call
    synchronize: Call
    create_stream: Call  # one that does not wait for the default stream
    synchronize_stream: Call
    upload: Call
    download: Call
    launch: Call
    create_event: Call  # one that keeps no time
    destroy_event: Call
    record_event: Call
    follow_event: Call
    synchronize_event: Call


class StreamHardware(Hardware):
    driver: Driver

    @cached_property
    def _streams(self) -> list[int]:
        return [int(self.driver.checked(self.driver.create_stream())) for _ in range(2)]

    def load(self, binary: bytes, name: str) -> Any:
        module = self.driver.checked(self.driver.load_module(binary))
        return self.driver.checked(self.driver.get_function(module, name.encode()))

    def allocate(self, size: int) -> tuple[int, int]:
        pointer = int(self.driver.checked(self.driver.allocate(size)))
        return pointer, pointer

    def free(self, handle: int) -> None:
        self.driver.checked(self.driver.free(handle))

    def shifted(self, handle: int, offset: int) -> int:
        return handle + offset

    def pin(self, size: int) -> HostBytes:
        address = int(self.driver.checked(self.driver.allocate_pinned(size, 0)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def queue(self, stream: int | None = None) -> Queue:
        return self._queue_on(self._streams[0] if stream is None else stream)

    def copy_queue(self) -> Queue:
        return self._queue_on(self._streams[1])

    def _queue_on(self, stream: int) -> Queue:
        return StreamQueue(self.driver, stream)

    def synchronize(self) -> None:
        self.driver.checked(self.driver.synchronize())


class StreamEvent:
    def __init__(self, driver: Driver) -> None:
        self.handle = driver.checked(driver.create_event())
        # The driver keeps an event that is destroyed early until it has completed.
        weakref.finalize(self, driver.destroy_event, self.handle)


class StreamQueue(Queue):
    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._checked, self._stream = driver, driver.checked, stream

    def upload(self, target: int, offset: int, source: HostBytes) -> None:
        host = source.ctypes.data
        self._checked(self._driver.upload(target + offset, host, source.size, self._stream))

    def download(self, target: HostBytes, source: int, offset: int) -> None:
        host = target.ctypes.data
        self._checked(self._driver.download(host, source + offset, target.size, self._stream))

    def launch(
        self, function: Any, grid: Shape3, block: Shape3, arguments: Sequence[int | bytes | None]
    ) -> Relaunch:
        parameters = Parameters(arguments)
        configuration = (function, *grid, *block, 0)
        launch, checked = self._driver.launch, self._checked

        def relaunch(stream: int, pointers: Sequence[int]) -> None:
            with parameters.lock:
                parameters.point_at(pointers)
                status = launch(*configuration, stream, parameters.address, 0)
            checked(status)

        relaunch(self._stream, parameters.pointers)
        return relaunch

    def mark(self) -> StreamEvent:
        event = StreamEvent(self._driver)
        self._checked(self._driver.record_event(event.handle, self._stream))
        return event

    def follow(self, event: StreamEvent) -> None:
        self._checked(self._driver.follow_event(self._stream, event.handle, 0))

    def wait(self, event: StreamEvent | None = None) -> None:
        if event is None:
            self._checked(self._driver.synchronize_stream(self._stream))
        else:
            self._checked(self._driver.synchronize_event(event.handle))
