"""The kernels that an architecture would get, found by running ops on an idle device."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import xpu
from tests.support import loops
from xpu.backends.base import DeviceInfo, Driver
from xpu.core.view import dense_strides
from xpu.interop import array
from xpu.runtime import dispatch, sources
from xpu.runtime.device import Device, DeviceContext
from xpu.verification import runner
from xpu.verification.cases import CASES


class SelfCheck(NamedTuple):
    file: str
    defines: dict

    @property
    def source(self):
        return sources.assemble(self.file, self.defines)


def _nothing(*arguments):
    return None


class IdleDriver(Driver):
    """It takes every command, and notes the launches."""

    load = free = upload = download = record_event = synchronize_event = synchronize = _nothing

    def __init__(self, arch, **info):
        usual = DeviceInfo("idle", arch, "none", False, 1 << 36, 1 << 36, 1024, 132)
        self.info, self.launches, self.allocations = replace(usual, **info), [], []
        self._addresses = itertools.count(1 << 40, 1 << 40)

    def allocate(self, size):
        self.allocations.append(size)
        return next(self._addresses)

    def pin(self, size):
        return np.empty(size, np.uint8)

    def launch(self, launches, addresses, stream):
        self.launches.extend(launches)


class _IdleContext(DeviceContext):
    def function(self, kernel):
        return kernel


def idle_device(arch, **info):
    """A GPU that runs nothing. Each launch's function is its KernelSpec."""
    context = _IdleContext(IdleDriver(arch, **info))
    return Device("idle:0", "idle", "idle", arch, dispatch.features_of(arch), context)


def empty(device, shape, dtype):
    """An xpu.Array that nothing is copied into."""
    allocator = array.ADAPTER.allocator(None, device, dtype, range(len(shape)))
    return allocator.allocate(shape, dense_strides(shape, 1))


def launches_of(device, work):
    device._context.driver.launches.clear()
    work()
    return list(device._context.driver.launches)


def kernels_of(arch, work):
    """What `work(device)` would compile on a GPU of this architecture."""
    device = idle_device(arch)
    return list(dict.fromkeys(each.function for each in launches_of(device, lambda: work(device))))


@functools.cache
def every_kernel(arch):
    """The self-check, large tiles, and all that `xpu verify` compiles for the best variants."""

    def verify(device):
        for op, cases in CASES.items():
            for case in cases():
                runner.run(op, case, device)
        rows = empty(device, (4096, 64), "int8")
        xpu.matmul(rows, rows.T)
        x = empty(device, (64, 4096), "float32")
        loops.total(x), loops.take(x, empty(device, (9,), "int64"))

    selfcheck = SelfCheck("selfcheck.c", dispatch.header_defines(dispatch.features_of(arch)))
    return [selfcheck, *kernels_of(arch, verify)]


def kernels_to_compile(arch):
    """On one architecture of each vendor, every kernel. On the others, each kernel's code once."""
    if arch in ("sm_90", "gfx906"):
        return every_kernel(arch)
    choices = "LOOP", "PASS", "SUM_SIZE", "LAYOUT0", "LAYOUT1", "TILE_M", "RUNS"
    unlike = {(k.file, *map(k.defines.get, choices)): k for k in reversed(every_kernel(arch))}
    return list(unlike.values())


def kernels_by_signs(arch, file, **defines):
    """One kernel of a file, with these defines, for each sign pair that it has."""
    chosen = {}
    for kernel in every_kernel(arch):
        if kernel.file == file and defines.items() <= kernel.defines.items():
            signs = kernel.defines.get("SIGNED1"), kernel.defines.get("SIGNED2")
            chosen.setdefault(signs, kernel)
    assert chosen
    return chosen
