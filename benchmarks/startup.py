"""What `import xpu` adds to NumPy's import."""

import statistics
import subprocess
import sys

TARGET_SECONDS = 0.1

_PROGRAM = """
import numpy, time
start = time.perf_counter()
import xpu
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    runs = (subprocess.check_output([sys.executable, "-c", _PROGRAM]) for _ in range(5))
    return statistics.median(map(float, runs))
