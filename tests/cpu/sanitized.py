"""Work under clang's sanitizers: python -m tests.cpu.sanitized {address,thread} PART...

Zig's clang instruments the pool and the kernels, and GCC's runtime for that sanitizer must be in
LD_PRELOAD. `address` also checks for undefined behaviour. A part is `pool`, one of `FAULTS`,
or one of tests/server/ragged.py.
"""

import ctypes
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import xpu
from tests.server import ragged
from xpu.backends.cpu import compiler
from xpu.core import host_memory
from xpu.kernels.attention import cpu as attention
from xpu.kernels.gemm import cpu as gemm
from xpu.kernels.loops import cpu as loops

FLAGS = {
    "address": ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize=function"),
    "thread": (
        "-fsanitize=thread",
        *("-mllvm", "-tsan-instrument-func-entry-exit=0"),  # An ended work-item never returns.
        *("-mllvm", "-tsan-instrument-memintrinsics=0"),  # The runtime watches memcpy itself.
    ),
}
FAULTS = {
    "overrun": "p[16] = 1;",
    "overflow": "p[0] = p[1] + 0x7FFFFFFF;",
    # Once the workers have been woken, a group waits for others to start. It gives up in the end,
    # because the pool starts no more groups when a launch's time slice is over.
    "race": """if (xpu_group_id(0) < 1 << 19) return;
        xpu_atomic_add_u32((uint32_t*)p + 8, 1);
        for (int i = 0; i < 1 << 26 && xpu_atomic_add_u32((uint32_t*)p + 8, 0) < 3; i++) {}
        p[0]++;""",
}
REVERSE = """#include "xpu.h"
__attribute__((no_sanitize("address"))) /* Items take turns on one stack, which it cannot follow. */
XPU_KERNEL reverse(int* p) {
  XPU_SHARED int held[64];
  held[xpu_local_id(0)] = p[xpu_global_id(0)];
  xpu_barrier();
  p[xpu_global_id(0)] = held[63 - xpu_local_id(0)];
}"""


def exact_block(shape, strides):
    """Aligned as an arena is, but with no slack that would hide an overrun."""
    libc, address = ctypes.CDLL(None), ctypes.c_void_p()
    assert not libc.posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(shape[0]))
    memory = (ctypes.c_uint8 * shape[0]).from_address(address.value)
    weakref.finalize(memory, libc.free, address).atexit = False
    return np.frombuffer(memory, np.uint8)


def pool():
    """Callers that compete for it, with launches whose groups wait at a barrier."""
    kernel = xpu.Kernel(REVERSE, "reverse")

    def call(groups):
        p = np.arange(groups * 64, dtype=np.int32).reshape(groups, 64)
        right = p[:, ::-1].copy()
        for _ in range(9):
            kernel(p, grid=groups, block=64, device="cpu:0")
        assert (p == right).all()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call, [1, 2, 3, 67, 700] * 3))


def main(sanitizer, *parts):
    compiler._FLAGS += ("-O1", "-gline-tables-only", *FLAGS[sanitizer])
    host_memory.ARENA = host_memory.ARENA._replace(allocate=exact_block)
    # Even small work is shared between threads.
    loops._MIN_TASK = gemm._MIN_TASK_MACS = gemm._MIN_TASK_WEIGHT_BYTES = 64
    attention._SMALLEST_GROUP = 64
    for body in filter(None, map(FAULTS.get, parts)):
        source = f'#include "xpu.h"\nXPU_KERNEL wrong(int* p) {{ {body} }}'
        xpu.Kernel(source, "wrong")(np.ones(16, np.int32), grid=1 << 20, block=1, device="cpu:0")
    if "pool" in parts:
        pool()
    ragged.main("cpu:0", *(part for part in parts if part in ragged.PARTS))


if __name__ == "__main__":
    main(*sys.argv[1:])
