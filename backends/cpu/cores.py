"""How many threads the pool gets."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 1024


def threads() -> int:
    asked = os.environ.get("XPU_THREADS", "").strip()
    if not asked:
        return min(_allowed(), MAX_THREADS, *map(math.ceil, quotas()))
    if not (asked.isascii() and asked.isdigit() and 1 <= int(asked[:9]) <= MAX_THREADS):
        raise ValueError(f"XPU_THREADS is {asked!r}; set it to a number from 1 to {MAX_THREADS}")
    return int(asked)


def _allowed() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, for each control group around this process that limits its CPU time."""
    try:
        lines = (root / "proc/self/cgroup").read_text("utf-8", "replace").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A container sees its own group at the top, whatever the path says.
        for group in (inner := Path(path.lstrip("/")), *inner.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota / period
