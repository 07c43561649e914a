"""The pool under sanitizers. XPU_TEST_THOROUGH=1 adds the kernels, which takes minutes."""

import ctypes.util
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import needs, programs

RUNTIMES = {"address": ("asan", "ubsan"), "thread": ("tsan",)}
SETTINGS = {
    "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit.
    "UBSAN_OPTIONS": "halt_on_error=1",
    "TSAN_OPTIONS": "halt_on_error=1",
    "XPU_THREADS": "3",
    "OPENBLAS_NUM_THREADS": "1",  # Its threads meet in ways that the sanitizer cannot see.
}
PROBE = "import numpy, threading; threading.Thread().start()"


def watched(sanitizer, part):
    libraries = [*map(ctypes.util.find_library, RUNTIMES[sanitizer])]
    if not (all(libraries) and shutil.which("setarch")):
        needs.missing("sanitizers", "GCC's runtimes for them, or setarch, are not installed")

    def run(*arguments):
        """Older runtimes fail at random where the system places memory at random."""
        preload = f"LD_PRELOAD={' '.join(libraries)}"
        command = ["setarch", "-R", "env", preload, sys.executable, *arguments]
        options = {"capture_output": True, "text": True, "check": False, "timeout": 1200}
        return subprocess.run(command, cwd=programs.ROOT, env=os.environ | SETTINGS, **options)

    if (probe := run("-c", PROBE)).returncode:
        needs.missing("sanitizers", f"Python does not run under them: {probe.stderr[:200]}")
    return run("-m", "tests.cpu.sanitized", sanitizer, part)


@pytest.mark.parametrize("part", ["pool", "models", "engine", "kernels"])
@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_a_sanitizer_finds_nothing(cpu, sanitizer, part):
    if part != "pool" and not needs.THOROUGH:
        needs.missing("XPU_TEST_THOROUGH=1", "it compiles every kernel again")
    done = watched(sanitizer, part)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr[:4000]


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("address", "overrun", "heap-buffer-overflow"),
        ("address", "overflow", "signed integer overflow"),
        ("thread", "race", "data race"),
    ],
)
def test_a_sanitizer_would_find_a_fault(cpu, sanitizer, fault, report):
    assert report in watched(sanitizer, fault).stderr
