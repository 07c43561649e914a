"""The host's CPU, with the compiler of the ziglang wheel and a thread pool of xpu's own."""

from collections.abc import Sequence

from xpu.backends.base import Driver

REMEDY = "on Linux or macOS, from xpu's folder: pip install --force-reinstall ."


def probe() -> Sequence[Driver]:
    from xpu.backends.cpu.driver import CpuDriver

    return [CpuDriver()]
