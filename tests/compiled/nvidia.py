"""Machine code for any NVIDIA architecture, with no GPU.

NVRTC 13 has dropped the architectures before sm_75, and a process can load only one NVRTC. So the
compiler runs in a process of its own: this file as a script, which takes and gives JSON lists.
"""

import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import needs

ARCHITECTURES = ("sm_50", "sm_61", "sm_75", "sm_80", "sm_90", "sm_120")


def _nvrtc_for(arch, older):
    need, package, library = "nvrtc", "nvidia-cuda-nvrtc", "libnvrtc.so.13"
    if older or int(arch.removeprefix("sm_")) < 75:
        need, package, library = "nvrtc12", "nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12"
    try:
        importlib.metadata.version("cuda-bindings")
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError as error:
        needs.missing(need, f"{error.name} is not installed")
    return next(str(file.locate()) for file in files if file.name == library)


def _in_own_process(job, arch, sources, older=False):
    command = [sys.executable, "-m", "tests.compiled.nvidia", job, _nvrtc_for(arch, older), arch]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, input=json.dumps(sources), capture_output=True, text=True, cwd=root, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def compile_all(arch, *sources, older=False):
    """Compile each source as xpu does, and give the bytes of stack that it needs.

    With `older`, NVRTC 12 does it even where 13 could.
    """
    return _in_own_process("stack", arch, sources, older)


def disassemble(arch, *sources):
    """The SASS listing of each source."""
    if not shutil.which("nvdisasm"):
        needs.missing("nvdisasm", "it is not on the path")
    return _in_own_process("listing", arch, sources)


def ptx(arch, *sources):
    return _in_own_process("ptx", arch, sources)


def _stack(binary):
    # A record of .nv.info: format 4, attribute FRAME_SIZE, 8 bytes that hold a symbol and the size.
    sizes = re.findall(rb"\x04\x11\x08\x00..\x00\x00(....)", binary, re.DOTALL)
    return max(int.from_bytes(size, "little") for size in sizes)


def _listing(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = ["nvdisasm", "--print-code", file.name]
        return subprocess.check_output(command, text=True)


def _main(job, library, arch):
    # NVRTC opens its builtins by name, and finds those that are already loaded.
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(os.fspath(builtins))
    ctypes.CDLL(library)
    from xpu.backends import cache
    from xpu.backends.cuda.compiler import Nvrtc

    compiler, read = Nvrtc(arch), {"stack": _stack, "listing": _listing, "ptx": bytes.decode}[job]
    if job == "ptx":
        compiler._target = arch.replace("sm", "compute")
    json.dump([read(cache.compiled(compiler, s)) for s in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    _main(*sys.argv[1:])
