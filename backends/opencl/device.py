"""An OpenCL device. It is its own compiler: OpenCL builds only for a device that is present."""

from __future__ import annotations

import functools
import itertools
import platform
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pyopencl as cl
from numpy._core._multiarray_umath import __cpu_features__

from xpu.backends.base import Declared, Facts, Hardware, HostBytes, Queue, Shape3
from xpu.errors import CompileError, DeviceError

P = ParamSpec("P")
R = TypeVar("R")

# A kernel's own limit can be lower than its device's, and common GPU drivers hold it at this.
SAFE_GROUP = 256

_CPU_FLAGS = {"vnni": "AVX512VNNI", "avx2": "AVX2"}  # as NumPy has probed them


def _reporting(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def reported(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed: {error}") from error

    return reported


def list_devices() -> list[OpenCLHardware]:
    """GPUs, then CPUs. PoCL leads the CPU drivers because it takes inline assembly."""
    try:
        drivers = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from error
    found, faults = {}, []
    for driver in drivers:
        try:
            # A driver that is registered twice lists the same devices in the same order, while
            # two cards of one model differ in their position.
            for position, device in enumerate(driver.get_devices()):
                found[driver.name, driver.version, position] = OpenCLHardware(device)
        except cl.Error as error:
            faults.append(f" ({driver.name}: {error})")
    if not found:
        raise DeviceError("the OpenCL drivers list no device" + "".join(faults))
    return sorted(found.values(), key=lambda d: (d.facts.is_cpu, "PoCL" not in d.facts.driver))


def _facts(device: Any) -> Facts:
    is_cpu = bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)
    features = {"simd", "zerocopy"} if is_cpu else set()
    if "cl_khr_fp64" in device.extensions.split():
        features.add("fp64")
    driver = device.platform.name.replace("Portable Computing Language", "PoCL")
    if is_cpu and driver == "PoCL":  # Other drivers refuse inline assembly.
        features.update(name for name, flag in _CPU_FLAGS.items() if __cpu_features__.get(flag))
    return Facts(
        name=device.name.strip(),
        arch=platform.machine() if is_cpu else "gpu",
        driver=f"{driver} {device.driver_version}",
        is_cpu=is_cpu,
        memory=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        max_group=min(device.max_work_group_size, SAFE_GROUP),
        units=device.max_compute_units,
        features=frozenset(features),
    )


def _renumbered(log: str, source: str) -> str:
    """NVIDIA's compiler counts the lines of the whole text, whatever #line says."""
    lines = source.split("\n")

    def place(found: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(lines[: int(found[1]) - 1])):
            if directive := re.fullmatch(r'#line (\d+) "(.*)"', line):
                return f"{directive[2]}:{int(directive[1]) + distance}"
        return found[0]

    return re.sub(r"<kernel>:(\d+)", place, log)


class OpenCLCompiler:
    def __init__(self, device: Any, facts: Facts) -> None:
        self._device = device
        self._flags = ["-w"]  # PoCL would count warnings on the standard error stream
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._flags.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if re.match(r"PoCL [456]\.", facts.driver):
            self._flags.append("-DXPU_IMPL_POCL_4_TO_6")
        self.name = device.opencl_c_version.strip()
        self.identity = " ".join(
            (device.platform.version, facts.driver, facts.name, device.version, *self._flags)
        )

    @functools.cached_property
    def context(self) -> Any:
        return cl.Context([self._device])

    def _build(self, program: Any, *flags: str) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # drivers log on success too
            return program.build([*self._flags, *flags])

    def _build_source(self, source: str, *flags: str) -> Any:
        try:
            return self._build(cl.Program(self.context, source), *flags)
        except cl.Error as error:
            log = _renumbered(str(error), source)
            raise CompileError(f"the OpenCL compiler failed: {log}") from None

    @_reporting
    def compile(self, source: str) -> bytes:
        return bytes(self._build_source(source).binaries[0])

    @_reporting
    def declared(self, source: str, name: str) -> list[Declared]:
        kernel = cl.Kernel(self._build_source(source, "-cl-kernel-arg-info"), name)
        spaces, info, found = cl.kernel_arg_address_qualifier, cl.kernel_arg_info, []
        for k in range(kernel.num_args):
            space = kernel.get_arg_info(k, info.ADDRESS_QUALIFIER)
            if space == spaces.LOCAL:
                raise CompileError(
                    f"parameter {k} of {name} points at shared memory, which no call can pass; "
                    "declare an XPU_SHARED array inside the kernel"
                )
            is_const = (
                kernel.get_arg_info(k, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
            )
            spelled = kernel.get_arg_info(k, info.TYPE_NAME).rstrip("*\0 ")
            found.append(Declared(spelled, space != spaces.PRIVATE, bool(is_const)))
        return found

    def link(self, binary: bytes) -> Any:
        return self._build(cl.Program(self.context, [self._device], [binary]))


class OpenCLHardware(Hardware):
    compiler: OpenCLCompiler

    def __init__(self, device: Any) -> None:
        self.facts = _facts(device)
        self.compiler = OpenCLCompiler(device, self.facts)
        if not self.facts.driver.startswith("PoCL"):
            self.share_alignment = 128  # Intel's runtime wants that of OpenCL's widest type.
        self._addresses = itertools.count(1 << 64, 1 << 64)

    @functools.cached_property
    def _queues(self) -> list[Any]:
        return [cl.CommandQueue(self.compiler.context) for _ in range(2)]

    @_reporting
    def load(self, binary: bytes, name: str) -> tuple[Any, threading.Lock]:
        # A kernel object holds its arguments, so one thread at a time may set them and launch.
        return cl.Kernel(self.compiler.link(binary), name), threading.Lock()

    def declared(self, source: str, name: str) -> list[Declared]:
        return self.compiler.declared(source, name)

    @_reporting
    def allocate(self, size: int) -> tuple[Any, int]:
        buffer = cl.Buffer(self.compiler.context, cl.mem_flags.READ_WRITE, size)
        return buffer, next(self._addresses)

    @_reporting
    def free(self, handle: Any) -> None:
        handle.release()

    @_reporting
    def pin(self, size: int) -> HostBytes:
        buffer = cl.Buffer(self.compiler.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: HostBytes
        mapped, _ = cl.enqueue_map_buffer(self._queues[0], buffer, access, 0, size, np.uint8)
        return mapped

    @_reporting
    def share(self, host: HostBytes, writable: bool) -> Any:
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self.compiler.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    @_reporting
    def queue(self, stream: int | None = None) -> Queue:
        return OpenCLQueue(self._queues[0])

    @_reporting
    def copy_queue(self) -> Queue:
        return OpenCLQueue(self._queues[1])

    @_reporting
    def synchronize(self) -> None:
        for queue in self._queues:
            queue.finish()


class OpenCLQueue(Queue):
    """One call's share of a command queue.

    It keeps the event of each command: a command that failed shows only in its own event, and
    dropping a copy's event makes pyopencl wait for the copy.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._events: list[Any] = []

    @_reporting
    def upload(self, target: Any, offset: int, source: HostBytes) -> None:
        copy = cl.enqueue_copy(self._queue, target, source, dst_offset=offset, is_blocking=False)
        self._events.append(copy)

    @_reporting
    def download(self, target: HostBytes, source: Any, offset: int) -> None:
        copy = cl.enqueue_copy(self._queue, target, source, src_offset=offset, is_blocking=False)
        self._events.append(copy)

    @_reporting
    def launch(
        self,
        function: tuple[Any, threading.Lock],
        grid: Shape3,
        block: Shape3,
        arguments: Sequence[Any],
    ) -> None:
        kernel, lock = function
        items = tuple(groups * size for groups, size in zip(grid, block, strict=True))
        with lock:
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            self._events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, items, block))

    @_reporting
    def publish(self, shared: Any) -> None:
        # The standard promises that the host sees the bytes only once the buffer has been mapped.
        mapped, event = cl.enqueue_map_buffer(
            self._queue, shared, cl.map_flags.READ, 0, shared.size, np.uint8, is_blocking=False
        )
        self._events += [event, mapped.base.release(self._queue)]

    @_reporting
    def mark(self) -> Any:
        self._events.append(cl.enqueue_marker(self._queue))
        self._queue.flush()  # Another queue may wait only for an event that has been flushed.
        return self._events[-1]

    @_reporting
    def follow(self, event: Any) -> None:
        self._events.append(cl.enqueue_barrier(self._queue, wait_for=[event]))

    @_reporting
    def wait(self, event: Any = None) -> None:
        count = len(self._events) if event is None else self._events.index(event) + 1
        if count:
            due, self._events = self._events[:count], self._events[count:]
            cl.wait_for_events(due)
