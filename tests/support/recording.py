"""The kernels that an architecture would get, found by running ops on an idle device."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

import xpu
from xpu import dispatch
from xpu.backends.base import Facts, Hardware, Queue
from xpu.runtime import sources
from xpu.runtime.device import Device, Site
from xpu.verification import runner
from xpu.verification.cases import CASES


class Kernel(NamedTuple):
    file: str
    defines: dict

    @property
    def source(self):
        return sources.assemble(self.file, self.defines)


def _nothing(*arguments):
    return None


class _IdleQueue(Queue):
    upload = download = launch = mark = follow = wait = _nothing


class _IdleHardware(Hardware):
    load = free = synchronize = _nothing

    def __init__(self, arch):
        self.facts = Facts("idle", arch, "none", False, 1 << 36, 1 << 36, 1024, 132)
        self._addresses = itertools.count(1 << 40, 1 << 40)

    def allocate(self, size):
        address = next(self._addresses)
        return address, address

    def pin(self, size):
        return np.empty(size, np.uint8)

    def queue(self, stream=None):
        return _IdleQueue()

    copy_queue = queue


class _RecordingSite(Site):
    def __init__(self, arch):
        super().__init__(_IdleHardware(arch))
        self.kernels = []

    def function(self, file, name, defines, shared=0):
        if (kernel := Kernel(file, dict(defines))) not in self.kernels:
            self.kernels.append(kernel)


def kernels_of(arch, work):
    """What `work(device)` would compile on a GPU of this architecture."""
    site = _RecordingSite(arch)
    work(Device("idle:0", "idle", "idle", arch, dispatch.features_of(arch), site))
    return site.kernels


@functools.cache
def every_kernel(arch):
    """The self-check, large tiles, and all that `xpu verify` compiles for the best variants."""

    def verify(device):
        for op, cases in CASES.items():
            for case in cases():
                runner.run(op, case, device)
        rows = xpu.Array._of(device._allocate((4096, 64), "int8", (0, 1)), device)
        xpu.matmul(rows, xpu.Array._of(rows._view.permuted((1, 0)), device))

    selfcheck = Kernel("selfcheck.c", dispatch.header_defines(dispatch.features_of(arch)))
    return [selfcheck, *kernels_of(arch, verify)]


def kernels_to_compile(arch):
    """On one architecture of each vendor, every kernel. On the others, each kernel's code once."""
    if arch in ("sm_90", "gfx906"):
        return every_kernel(arch)
    choices = "WALK", "PASS", "SUM_SIZE", "LAYOUT1", "LAYOUT2", "TILE_ROWS", "RUNS"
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
