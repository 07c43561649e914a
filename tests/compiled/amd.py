"""Machine code for any AMD architecture, with no GPU."""

import re
import struct
import subprocess
import tempfile
from typing import NamedTuple

from tests.support import needs, rocm
from xpu.backends import cache
from xpu.backends.hip import process
from xpu.backends.hip.compiler import Hiprtc

# Each architecture with its instruction for four signed bytes.
SIGNED_DOTS = {
    "gfx803": None,
    "gfx900": None,
    "gfx906": "v_dot4_i32_i8",
    "gfx908": "v_dot4c_i32_i8",
    "gfx90a": "v_dot4c_i32_i8",
    "gfx942": "v_dot4c_i32_i8",
    "gfx1010": None,
    "gfx1030": "v_dot4c_i32_i8",
    "gfx1100": "v_dot4_i32_iu8",
    "gfx1151": "v_dot4_i32_iu8",
    "gfx1200": "v_dot4_i32_iu8",
}
ARCHITECTURES = tuple(SIGNED_DOTS)


class Code(NamedTuple):
    listing: str
    scratch: int  # bytes for each work-item
    float_mode: int  # two fields of rounding and two of denormals, two bits each
    wave_size: int


NEAREST_EVEN_WITH_DENORMALS = 0b11_11_00_00


def compiler(arch):
    if lack := rocm.lack("llvm-objdump"):
        needs.missing("hiprtc", lack)
    return Hiprtc(arch)


def _objdump(binary):
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(binary)
        file.flush()
        command = [rocm.tool("llvm-objdump"), "--syms", "--disassemble", file.name]
        return subprocess.check_output(command, text=True)


def disassemble_at_defaults(arch, source, flags):
    """Compile with HIP's own header, and with none of xpu's flags."""
    worker = process.worker(compiler(arch)._library)
    binary, log = worker.compile(source, [f"--offload-arch={arch}", *flags], {})
    assert not log
    return _objdump(binary)


def disassemble(arch, source):
    """Compile a source of one kernel as xpu does."""
    binary = cache.compiled(compiler(arch), source)
    text = _objdump(binary)
    # The kernel's descriptor is in the first segment, where addresses are offsets in the file.
    (address,) = re.findall(r"^([0-9a-f]{16}) .*\.kd$", text, re.MULTILINE)
    scratch, resources, properties = struct.unpack_from("<4xI40xI4xH", binary, int(address, 16))
    listing = re.sub(r" *//.*|_e32|_e64", "", text.partition("Disassembly")[2])
    return Code(listing, scratch, resources >> 12 & 0xFF, 32 if properties >> 10 & 1 else 64)
