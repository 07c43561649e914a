"""No kernel leaves its arrays or races, as far as the vendors' checkers can see."""

import shutil
import subprocess
import sys

import pytest

from tests.server import ragged
from tests.support import needs, programs

SANITIZER = ["compute-sanitizer", "--padding", "1024"]  # Else an overrun may find another array.
OVERRUN = """
import sys, numpy as np, xpu
source = '#include "xpu.h"\\nXPU_KERNEL far(XPU_GLOBAL int* p) { p[200] = 1; }'
xpu.Kernel(source, "far")(xpu.asarray(np.zeros(4, "i4"), device=sys.argv[1]), grid=1, block=1)
"""


def watched(checker, *arguments):
    if not shutil.which(checker[0]):
        needs.missing(checker[0], "it is not on the path")
    command = [*checker, sys.executable, *arguments]
    return subprocess.run(command, cwd=programs.ROOT, capture_output=True, text=True, check=False)


def test_oclgrind_finds_nothing(tmp_path):
    checker = ["oclgrind", "--data-races", "--log", log := tmp_path / "log"]
    done = watched(checker, "-m", "tests.server.ragged", "opencl", "kernels")
    assert (done.stdout, log.read_text("utf-8")[:4000]) == ("done\n", ""), done.stderr


def test_oclgrind_would_find_an_overrun(tmp_path):
    watched(["oclgrind", "--log", log := tmp_path / "log"], "-c", OVERRUN, "opencl")
    assert "Invalid write" in log.read_text("utf-8")


@pytest.mark.parametrize("part", ragged.PARTS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(gpu, tool, part):
    checker = [*SANITIZER, "--tool", tool, "--error-exitcode", "1"]
    done = watched(checker, "-m", "tests.server.ragged", gpu.id, part)
    assert (done.returncode, "done" in done.stdout) == (0, True), done.stdout[:4000] + done.stderr


def test_compute_sanitizer_would_find_an_overrun(gpu):
    assert "Invalid __global__ write" in watched(SANITIZER, "-c", OVERRUN, gpu.id).stdout
