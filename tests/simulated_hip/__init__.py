"""A stand-in for ROCm that runs hiprtc's own output on the CPU.

xpu and hip-python are used as they are. They find two libraries in place of ROCm's:

- libhiprtc.so (hiprtc.c) has the real hiprtc stop at its optimised bitcode, which translate.py
  turns into an x86 library;
- libamdhip64.so (runtime.c, waves.c, matrix.c) lists four GPUs and runs that library, with a fiber
  for each lane.

So it proves the host code, the header's branches and what the optimiser makes of them. It says
nothing of instruction selection, which tests/compiled reads instead.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import programs, rocm
from xpu.backends.hip import libraries

ARCHITECTURES = ("gfx906", "gfx1030", "gfx1100", "gfx942")  # of hip:0 to hip:3

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[1] / ".tools" / "simulated_hip"


def obstacle():
    """Why the stand-in cannot run here, if it cannot."""
    if libraries.loaded_runtimes():
        return "a real HIP runtime is loaded"
    if sys.platform != "linux" or "avx2" not in Path("/proc/cpuinfo").read_text():
        return "the stand-in needs Linux on an x86 CPU with AVX2"
    return rocm.lack("llvm-dis", "llc", "cc")


def build():
    """The folder that stands in for ROCM_PATH. Its name changes whenever its contents would."""
    tools = " ".join(rocm.tool(name) for name in ("llvm-dis", "llc", "cc"))
    translate = f"{sys.executable} -IS {_HERE / 'translate.py'} {tools}"
    flags = [f'-DREAL_HIPRTC="{libraries.compiler()}"', f'-DTRANSLATE="{translate}"']
    files = [*sorted(_HERE.glob("*.[ch]")), _HERE / "translate.py"]
    key = hashlib.sha256(repr([flags, [file.read_bytes() for file in files]]).encode())
    root = _BUILDS / key.hexdigest()[:16]
    if not root.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=_BUILDS))
        (draft / "lib").mkdir()
        runtime = ["runtime.c", "waves.c", "matrix.c"]
        for name, sources in (("hiprtc", ["hiprtc.c"]), ("amdhip64", runtime)):
            output = draft / "lib" / f"lib{name}.so"
            options = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", *flags]
            subprocess.run(["cc", *options, *sources, "-lm", "-o", output], cwd=_HERE, check=True)
        try:
            draft.rename(root)
        except OSError:  # Another process was quicker.
            shutil.rmtree(draft)
    return root


def load():
    """Put the stand-in into this process, before xpu's first call, and into programs it starts."""
    path = programs.SETTINGS["LD_PRELOAD"] = os.fspath(build() / "lib" / "libamdhip64.so")
    runtime = ctypes.CDLL(path, os.RTLD_GLOBAL)
    runtime.simulated_parameter_sizes.restype = ctypes.POINTER(ctypes.c_uint32)
    _check_argument_sizes(runtime)


def _check_argument_sizes(runtime):
    """A table of addresses carries no sizes, so they are compared just before it is made."""
    from xpu.backends.hip.device import HipFunction

    pack = HipFunction.pack

    def checked(self, launch, pointers):
        listed = runtime.simulated_parameter_sizes(ctypes.c_void_p(int(self.handle)))
        declared, given = listed[1 : 1 + listed[0]], [size or 8 for size in self.signature.sizes]
        assert given == declared, f"the kernel takes {declared} bytes, and was given {given}"
        assert 8 * len(launch.pointers) + len(launch.values) == sum(declared)
        pack(self, launch, pointers)

    HipFunction.pack = checked
