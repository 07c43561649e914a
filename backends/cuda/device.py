"""A CUDA device, used through its primary context, which torch, CuPy and JAX share."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

from cuda.bindings import driver

from xpu.backends.base import Facts
from xpu.backends.cuda.compiler import Nvrtc
from xpu.backends.streams import Driver, StreamHardware
from xpu.errors import DeviceError


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        _, text = driver.cuGetErrorString(result[0])
        raise DeviceError(f"CUDA failed with {result[0].name}: {(text or b'').decode()}")
    return result[-1]


_DRIVER = Driver(
    checked=_checked,
    load_module=driver.cuModuleLoadData,
    get_function=driver.cuModuleGetFunction,
    allocate=driver.cuMemAlloc,
    free=driver.cuMemFree,
    allocate_pinned=driver.cuMemHostAlloc,
    synchronize=driver.cuCtxSynchronize,
    create_stream=partial(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING),
    synchronize_stream=driver.cuStreamSynchronize,
    upload=driver.cuMemcpyHtoDAsync,
    download=driver.cuMemcpyDtoHAsync,
    launch=driver.cuLaunchKernel,
    create_event=partial(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING),
    destroy_event=driver.cuEventDestroy,
    record_event=driver.cuEventRecord,
    follow_event=driver.cuStreamWaitEvent,
    synchronize_event=driver.cuEventSynchronize,
)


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


class CudaHardware(StreamHardware):
    driver = _DRIVER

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

    def enter(self) -> bool:
        if int(_checked(driver.cuCtxGetCurrent())) == self._context:
            return False
        _checked(driver.cuCtxPushCurrent(self._context))
        return True

    def leave(self, previous: bool) -> None:
        if previous:
            _checked(driver.cuCtxPopCurrent())
