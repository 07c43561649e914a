"""A rotation that spreads large values over their neighbours, so that one scale fits them all."""

import numpy as np

from xpu.core.dtypes import Values
from xpu.reference.floats import float32

BLOCK = 64
SIGNS = 0x243F6A8885A308D3  # Bit i negates element i of a block. They are pi's fraction.


def signs(length: int) -> Values:
    return np.array([1 - 2 * (SIGNS >> i % BLOCK & 1) for i in range(length)], np.float32)


@np.errstate(all="ignore")
def hadamard(x: Values, block: int = BLOCK) -> Values:
    """In each block of the last axis, for d = 1, 2, 4, ..: a and b, d apart, give a + b, a - b."""
    y, distance = float32(x), 1
    while distance < block:
        a, b = np.moveaxis(y.reshape(y.size // (2 * distance), 2, distance), 1, 0)
        y, distance = np.stack([a + b, a - b], axis=1), 2 * distance
    return y.reshape(x.shape)


@np.errstate(all="ignore")
def rotate(x: Values) -> Values:
    """Along the last axis, which zeros fill up to whole blocks. Lengths and dot products stay."""
    filled = np.pad(float32(x), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return hadamard(filled * (signs(filled.shape[-1]) / 8))
