"""How many threads the pool gets."""

from xpu.backends import host

MAX_THREADS = 1024


def threads() -> int:
    asked = host.count_from_environment("XPU_THREADS", MAX_THREADS)
    return asked or min(host.usable_cores(), MAX_THREADS)
