"""Float steps are float32, each rounded once to nearest even."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpu.core import dtypes
from xpu.core.errors import DeviceError

QUIET_NAN = {
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC00000,
    "float64": 0x7FF8000000000000,
}
_DENORMAL = np.array(2, np.uint32).view(np.float32)


@np.errstate(all="ignore")
def require_denormals() -> None:
    if (_DENORMAL * np.float32(0.5)).view(np.uint32) != 1:
        raise DeviceError(
            "this thread flushes denormals to zero, so NumPy's floats are not exact; "
            "call torch.set_flush_denormal(False). Kernels on devices are not affected"
        )


def float32(x: Any) -> NDArray[np.float32]:
    require_denormals()
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(np.float32, copy=False)


def rounded(x: Any, dtype: str) -> NDArray[Any]:
    """A float result: rounded to `dtype`, with every NaN the positive quiet one."""
    require_denormals()
    with np.errstate(all="ignore"):
        result = np.array(x, dtypes.to_numpy(dtype))
    result.view(f"u{result.itemsize}")[np.isnan(x)] = QUIET_NAN[dtype]
    return result


@np.errstate(all="ignore")
def fma(a: Any, b: Any, c: Any) -> NDArray[np.float32]:
    """`a * b + c` of float32s, rounded once.

    The product is exact in float64. The sum is rounded to odd there, which keeps the second
    rounding from ever seeing a false tie.
    """
    product, addend = float32(a).astype(np.float64) * float32(b), float32(c).astype(np.float64)
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    is_inexact = np.abs(error) > 0
    bits = total.view(np.int64) - (is_inexact & ((error < 0) != (total < 0)))
    return float32(np.asarray(bits | is_inexact).view(np.float64))
