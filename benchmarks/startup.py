"""What a new process waits for: the import, and its first result on the CPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

_IMPORT = """
import numpy, time
start = time.perf_counter()
import xpu
print(time.perf_counter() - start)
"""
_FIRST_RESULTS = {
    "quantize": "xpu.quantize(x, 0.03, device='cpu')",
    "linear": "xpu.linear(x, xpu.Quantized(x.astype('i1'), x[:, :1]), device='cpu')",
    "search": "xpu.search(x[0], xpu.Quantized(x.astype('i1'), x[:, :1]), 10, device='cpu')",
}


class Wait(NamedTuple):
    name: str
    seconds: float
    target: float


def waits(on_cpu: bool) -> Iterator[Wait]:
    """With bytecode at hand, as an installed package has it. The first run writes it."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def run(code: str, cache: str = "") -> tuple[bytes, float]:
            start, command = time.perf_counter(), [sys.executable, "-c", code]
            output = subprocess.check_output(command, env={**env, "XPU_CACHE_DIR": cache})
            return output, time.perf_counter() - start

        imports = [float(run(_IMPORT)[0]) for _ in range(6)]
        yield Wait("import xpu, after NumPy", statistics.median(imports[1:]), 0.1)
        for op, call in _FIRST_RESULTS.items() if on_cpu else ():
            code = f"import numpy, xpu; x = numpy.ones((384, 384), 'f4'); {call}"
            caches = [tempfile.mkdtemp(dir=folder) for _ in range(5)]
            for state, target in (("cold", 2), ("warm", 0.5)):
                seconds = statistics.median(run(code, cache)[1] for cache in caches)
                yield Wait(f"a process with one {op}, {state} cache", seconds, target)
