"""A CUDA device, used through its primary context, which torch, CuPy and JAX share."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver

from xpu.backends.base import Facts, Hardware, HostBytes, Queue, Relaunch, Shape3
from xpu.backends.cuda.compiler import Nvrtc
from xpu.backends.parameters import Parameters
from xpu.errors import DeviceError


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        _, text = driver.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA failed with {result[0].name}: {(text or b'').decode()}")
    return result[-1]


def list_devices() -> list[CudaHardware]:
    try:
        status = driver.cuInit(0)
    except RuntimeError as error:  # the bindings load the driver at the first call
        raise DeviceError("NVIDIA's driver library cannot be loaded") from error
    _checked(status)
    devices = [CudaHardware(i) for i in range(_checked(driver.cuDeviceGetCount()))]
    if not devices:
        raise DeviceError("NVIDIA's driver lists no GPU")
    return devices


class CudaHardware(Hardware):
    def __init__(self, ordinal: int) -> None:
        self._device = _checked(driver.cuDeviceGet(ordinal))
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._attribute("COMPUTE_CAPABILITY_MINOR")
        version = _checked(driver.cuDriverGetVersion())
        memory = _checked(driver.cuDeviceTotalMem(self._device))
        self.facts = Facts(
            name=_checked(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(),
            arch=f"sm_{major}{minor}",
            driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
            is_cpu=False,
            memory=memory,
            max_allocation=memory,
            max_group=self._attribute("MAX_THREADS_PER_BLOCK"),
            units=self._attribute("MULTIPROCESSOR_COUNT"),
        )
        self.compiler = Nvrtc(self.facts.arch)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    @cached_property
    def _context(self) -> int:
        return int(_checked(driver.cuDevicePrimaryCtxRetain(self._device)))

    @cached_property
    def _streams(self) -> list[int]:
        apart_from_default = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return [int(_checked(driver.cuStreamCreate(apart_from_default))) for _ in range(2)]

    def enter(self) -> bool:
        if int(_checked(driver.cuCtxGetCurrent())) == self._context:
            return False
        _checked(driver.cuCtxPushCurrent(self._context))
        return True

    def leave(self, previous: bool) -> None:
        if previous:
            _checked(driver.cuCtxPopCurrent())

    def load(self, binary: bytes, name: str) -> Any:
        module = _checked(driver.cuModuleLoadData(binary))
        return _checked(driver.cuModuleGetFunction(module, name.encode()))

    def allocate(self, size: int) -> tuple[int, int]:
        pointer = int(_checked(driver.cuMemAlloc(size)))
        return pointer, pointer

    def free(self, handle: int) -> None:
        _checked(driver.cuMemFree(handle))

    def pin(self, size: int) -> HostBytes:
        address = int(_checked(driver.cuMemHostAlloc(size, 0)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def queue(self, stream: int | None = None) -> Queue:
        return CudaQueue(self._streams[0] if stream is None else stream)

    def copy_queue(self) -> Queue:
        return CudaQueue(self._streams[1])

    def synchronize(self) -> None:
        _checked(driver.cuCtxSynchronize())


class CudaEvent:
    def __init__(self) -> None:
        self.handle = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        # The driver keeps an event that is destroyed early until it has completed.
        weakref.finalize(self, driver.cuEventDestroy, self.handle)


class CudaQueue(Queue):
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def upload(self, target: int, offset: int, source: HostBytes) -> None:
        host = source.ctypes.data
        _checked(driver.cuMemcpyHtoDAsync(target + offset, host, source.size, self._stream))

    def download(self, target: HostBytes, source: int, offset: int) -> None:
        host = target.ctypes.data
        _checked(driver.cuMemcpyDtoHAsync(host, source + offset, target.size, self._stream))

    def launch(
        self, function: Any, grid: Shape3, block: Shape3, arguments: Sequence[int | bytes | None]
    ) -> Relaunch:
        parameters = Parameters(arguments)
        configuration = (function, *grid, *block, 0)

        def relaunch(stream: int, pointers: Sequence[int]) -> None:
            with parameters.lock:
                parameters.point_at(pointers)
                status = driver.cuLaunchKernel(*configuration, stream, parameters.address, 0)
            _checked(status)

        relaunch(self._stream, parameters.pointers)
        return relaunch

    def mark(self) -> CudaEvent:
        event = CudaEvent()
        _checked(driver.cuEventRecord(event.handle, self._stream))
        return event

    def follow(self, event: CudaEvent) -> None:
        _checked(driver.cuStreamWaitEvent(self._stream, event.handle, 0))

    def wait(self, event: CudaEvent | None = None) -> None:
        if event is None:
            _checked(driver.cuStreamSynchronize(self._stream))
        else:
            _checked(driver.cuEventSynchronize(event.handle))
