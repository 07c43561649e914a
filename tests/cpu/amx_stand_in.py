"""The variant `amx` on any CPU, with software in the place of the instructions that it lacks."""

import re
from dataclasses import replace
from pathlib import Path

from xpu.backends.cpu.driver import CpuDriver
from xpu.runtime import dispatch
from xpu.runtime.discovery import Candidate

_TILES = Path(__file__).with_suffix(".h").read_text("utf-8")

# For a CPU without VNNI: the same vectors of 16 lanes, and plain C for their three instructions.
_VECTORS = """
#define __AVX512BW__ 1
#define __AVX512VNNI__ 1
__attribute__((noinline)) static void add_byte_dots(void* sums, const void* u, const void* s) {
  for (int i = 0; i < 64; i++)
    ((unsigned*)sums)[i / 4] += ((const unsigned char*)u)[i] * ((const signed char*)s)[i];
}
template <class Shorts> static auto short_dots(Shorts a, Shorts b) {
  int sums __attribute__((ext_vector_type(16)));
  for (int i = 0; i < 16; i++) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
#define __builtin_ia32_pmaddwd512 short_dots
"""
_ASSEMBLY = {
    "vpdpbusd": "add_byte_dots(&sums, &u, &s);",
    "vmovdqu8": "__builtin_memcpy(&v, from, count);",
}


def _without_avx512(source):
    for instruction, plain in _ASSEMBLY.items():
        source, count = re.subn(rf'__asm__\("{instruction} [^;]*;', plain, source)
        assert count
    return _VECTORS + source


class _Compiler:
    def __init__(self, real, has_vnni):
        self._real, self._has_vnni = real, has_vnni
        self.name = real.name
        self.identity = f"{real.identity} {_TILES} {_VECTORS} {_ASSEMBLY}"

    def compile(self, source):
        if "gemm/cpu/vectors.h" in source:
            source = _TILES + (source if self._has_vnni else _without_avx512(source))
        return self._real.compile(source)


class _Driver(CpuDriver):
    def __init__(self, features):
        super().__init__()
        self._isa = "vnni" if "vnni" in features else dispatch.variant("quantize", features).isa
        self.info = replace(self.info, features=features | {"amx"})

    def compiler_for(self, isa):
        if isa != "amx":
            return super().compiler_for(isa)
        return _Compiler(super().compiler_for(self._isa), has_vnni=self._isa == "vnni")


def device(features):
    """A CPU with `amx` beside some of the host's features, once it has passed its check."""
    return Candidate("cpu", 0, _Driver(features)).device()
