"""A CUDA device, used through its primary context, which torch, CuPy and JAX share."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

from cuda.bindings import driver

from xpu.backends.base import Facts, Queue
from xpu.backends.cuda.compiler import Nvrtc
from xpu.backends.cuda.specialised import CudaQueue, Specialised
from xpu.backends.cuda.status import checked
from xpu.backends.streams import Driver, StreamHardware
from xpu.errors import DeviceError

_DRIVER = Driver(
    checked=checked,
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
    checked(status)
    devices = [CudaHardware(i) for i in range(checked(driver.cuDeviceGetCount()))]
    if not devices:
        raise DeviceError("NVIDIA's driver lists no GPU")
    return devices


class CudaHardware(StreamHardware):
    driver = _DRIVER

    def __init__(self, ordinal: int) -> None:
        self._device = checked(driver.cuDeviceGet(ordinal))
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._attribute("COMPUTE_CAPABILITY_MINOR")
        version = checked(driver.cuDriverGetVersion())
        memory = checked(driver.cuDeviceTotalMem(self._device))
        self.facts = Facts(
            name=checked(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(),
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
        return int(checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    @cached_property
    def _context(self) -> int:
        return int(checked(driver.cuDevicePrimaryCtxRetain(self._device)))

    def specialised(self, function: Any, shared: int) -> Specialised:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, shared))
        return Specialised(function, shared)

    def _queue_on(self, stream: int) -> Queue:
        return CudaQueue(self.driver, stream)

    def enter(self) -> bool:
        if int(checked(driver.cuCtxGetCurrent())) == self._context:
            return False
        checked(driver.cuCtxPushCurrent(self._context))
        return True

    def leave(self, previous: bool) -> None:
        if previous:
            checked(driver.cuCtxPopCurrent())
