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
