"""Pickles name the module of each class. Those that a release wrote must still find theirs."""

import sys

from xpu import interop
from xpu.core import errors, quantized
from xpu.interop import array

_RELEASED = {
    "xpu.arrays": interop,
    "xpu.arrays.array": array,
    "xpu.errors": errors,
    "xpu.quantized": quantized,
}


def keep_released_paths() -> None:
    sys.modules.update(_RELEASED)
