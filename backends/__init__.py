"""The backends. None of them knows an op."""

import importlib
from typing import cast

from xpu.backends.base import Backend

NAMES = ("cuda", "hip", "opencl", "cpu")


def backend(name: str) -> Backend:
    """Import a backend. That loads no driver: `probe` does."""
    return cast(Backend, importlib.import_module(f"xpu.backends.{name}"))
