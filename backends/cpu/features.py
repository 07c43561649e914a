"""Which rows of targets.py a processor has. kernels_src/cpu/probe.h asks the questions."""

import ctypes
from collections.abc import Iterable

from xpu.backends import host
from xpu.backends.cpu import targets
from xpu.backends.cpu.targets import InstructionSet

_REGISTERS = ("eax", "ebx", "ecx", "edx")


class Processor:
    """The host's processor, as the compiled runtime sees it."""

    def __init__(self, runtime: ctypes.CDLL, arch: str, system: str) -> None:
        self._runtime = runtime
        self.arch = arch
        self.system = system

    def name(self) -> str:
        name = ctypes.create_string_buffer(64)
        self._runtime.xpu_name(name)
        return name.value.decode(errors="replace").strip() or f"{self.arch} CPU"

    def cpuid(self, leaf: int, subleaf: int, register: str) -> int:
        registers = (ctypes.c_uint32 * 4)()
        self._runtime.xpu_cpuid(ctypes.c_uint32(leaf), subleaf, registers)
        return int(registers[_REGISTERS.index(register)])

    def xcr0(self) -> int:
        return int(self._runtime.xpu_xcr0())

    def request_xstate(self, component: int) -> bool:
        """Ask Linux to enable some registers for all of this process's threads."""
        return bool(self._runtime.xpu_request_xstate(component))

    def hwcap(self, kind: int) -> int:
        self._runtime.xpu_hwcap.restype = ctypes.c_uint64
        return int(self._runtime.xpu_hwcap(kind))

    def sysctl(self, name: str) -> bool:
        return bool(self._runtime.xpu_sysctl(name.encode()))


def instruction_sets(processor: Processor) -> frozenset[str]:
    supported = {"portable"}
    for isa in reversed(targets.INSTRUCTION_SETS):  # A set comes after the one that it extends.
        if isa.arch == processor.arch and isa.extends in supported and _supports(processor, isa):
            supported.add(isa.name)
    return frozenset(supported)


def _supports(processor: Processor, isa: InstructionSet) -> bool:
    if isa.arch == "aarch64":
        if processor.system == "darwin":
            return isa.sysctl is not None and processor.sysctl(isa.sysctl)
        return all(_has_bits(processor.hwcap(kind), bits) for kind, bits in isa.hwcap.items())

    if not all(_has_bits(processor.cpuid(*query), bits) for query, bits in isa.cpuid.items()):
        return False
    if not _has_bits(processor.xcr0(), isa.xcr0):
        return False
    if isa.xstate_permission is None:
        return True
    # A permission changes the process for good: Linux then refuses small stacks for signals. So it
    # is asked for last, and not at all for a set that would go unused.
    if host.names_from_environment("XPU_DISABLE") & {isa.name, "simd", "portable"}:
        return False
    return processor.request_xstate(isa.xstate_permission)


def _has_bits(word: int, bits: Iterable[int]) -> bool:
    return all(word >> bit & 1 for bit in bits)
