"""The CPU as a device. Its runtime is kernels_src/cpu, compiled and cached as a kernel is."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import os
import platform
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xpu import kernels_src
from xpu.backends import cache, host
from xpu.backends.base import (
    POINTER,
    Compiler,
    DeviceInfo,
    Driver,
    HostBytes,
    Launch,
    Signature,
    Step,
)
from xpu.backends.cpu import cores, features, targets
from xpu.backends.cpu.compiler import Zig
from xpu.core.errors import DeviceError, OutOfMemory
from xpu.core.integers import round_up

_RUNTIME = (
    *("xpu/integers.h", "xpu/cpu_group.h"),
    *("cpu/system.h", "cpu/probe.h", "cpu/barriers.h", "cpu/pool.c"),
)
_CACHE_LINE = 64


def runtime_source() -> str:
    root = Path(kernels_src.__file__).parent
    return "".join(f'#line 1 "{file}"\n{(root / file).read_text("utf-8")}' for file in _RUNTIME)


class Function(NamedTuple):
    entry: int
    layout: struct.Struct  # of a Launch in cpu/pool.c, with its pointers and values
    pointers: int
    is_worth_waking: bool  # xpu's planners give a launch several groups only if it is


def packed(launches: Sequence[Launch]) -> bytes:
    result = bytearray()
    for (entry, layout, count, is_worth_waking), grid, block, pointers, values, *_ in launches:
        head = entry, *grid, *block, count, is_worth_waking, layout.size
        result += layout.pack(*head, *itertools.chain(*pointers), values)
    return bytes(result)


_packed_lately = functools.lru_cache(maxsize=1024)(packed)


class CpuDriver(Driver):
    survives_fork = True

    def __init__(self) -> None:
        arch = targets.ARCHITECTURES.get(platform.machine())
        if arch is None or sys.platform not in targets.SYSTEMS:
            raise DeviceError(
                f"it runs on x86-64 and 64-bit Arm under Linux and macOS, "
                f"and this is {platform.machine()} under {sys.platform}"
            )
        threads, self._arch = cores.threads(), arch
        self.compiler = self.compiler_for("portable")
        runtime = _opened(cache.compiled(self.compiler, runtime_source()))
        processor = features.Processor(runtime, arch, sys.platform)
        runtime.xpu_reset(threads)
        os.register_at_fork(after_in_child=functools.partial(runtime.xpu_reset, threads))
        self._run = runtime.xpu_run
        self._run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64
        self._run.restype = ctypes.c_int64
        self._blocks: dict[int, HostBytes] = {}
        self.info = DeviceInfo(
            name=processor.name(),
            arch=arch,
            driver=f"xpu's pool of {threads} thread{'s' * (threads > 1)}",
            is_cpu=True,
            memory=host.total_memory(),
            max_allocation=sys.maxsize,
            max_group=1024,
            units=threads,
            features=features.instruction_sets(processor) | {"zerocopy", "fp64"},
        )

    def compiler_for(self, isa: str) -> Compiler:
        return Zig(self._arch, sys.platform, isa)

    def load(self, binary: bytes, name: str, signature: Signature) -> Function:
        count = signature.sizes.count(POINTER)
        layout = struct.Struct(f"Q6I2HI{2 * count}q{round_up(sum(signature.sizes), 8)}s")
        return Function(
            self._entry(binary, f"xpu_entry_{name}"), layout, count, signature.takes_offsets
        )

    def _entry(self, binary: bytes, symbol: str) -> int:
        return ctypes.cast(_opened(binary)[symbol], ctypes.c_void_p).value or 0

    def launch(self, launches: Sequence[Launch], addresses: list[int], stream: int) -> None:
        self._run_packed(_packed_lately(tuple(launches)), addresses, stream)

    def graph(self, launches: Sequence[Launch]) -> Step:
        return functools.partial(self._run_packed, packed(launches))

    def _run_packed(self, launches: bytes, addresses: list[int], stream: int) -> None:
        """The pool comes back now and then, so that Python can see to its signals."""
        slots, position = array.array("Q", addresses).tobytes(), 0
        while position := self._run(launches, len(launches), slots, position):
            if position < 0:
                raise OutOfMemory.after(MemoryError("for the stacks of a kernel's work-items"))

    def allocate(self, size: int) -> int:
        try:
            block = self.pin(size + _CACHE_LINE)
        except MemoryError as refusal:
            raise OutOfMemory.after(refusal) from None
        address = round_up(block.ctypes.data, _CACHE_LINE)
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def free_memory(self) -> int:
        return min(host.free_memory(), self.info.memory)

    def pin(self, size: int) -> HostBytes:
        return np.empty(size, np.uint8)

    def upload(self, target: int, source: HostBytes, stream: int) -> None:
        ctypes.memmove(target, source.ctypes.data, source.size)

    def download(self, target: HostBytes, source: int, stream: int) -> None:
        ctypes.memmove(target.ctypes.data, source, target.size)


def _opened(binary: bytes) -> ctypes.CDLL:
    """A library stays loaded once its file has gone."""
    import tempfile

    try:
        with tempfile.NamedTemporaryFile(prefix="xpu-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise DeviceError(
            f"compiled code cannot be loaded ({error}); set TMPDIR to a folder that has room and "
            "is not mounted noexec"
        ) from None
