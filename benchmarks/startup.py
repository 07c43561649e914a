"""What `import xpu` adds to NumPy's import."""

import os
import statistics
import subprocess
import sys
import tempfile

TARGET_SECONDS = 0.1

_PROGRAM = """
import numpy, time
start = time.perf_counter()
import xpu
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    """With bytecode at hand, as an installed package has it. The first run writes it."""
    with tempfile.TemporaryDirectory() as bytecode:
        command = [sys.executable, "-c", _PROGRAM]
        env = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [float(subprocess.check_output(command, env=env)) for _ in range(6)]
    return statistics.median(runs[1:])
