"""NumPy, torch, CuPy and DLPack arrays in, and the caller's type out; xpu's own Array."""

import importlib
import sys
from typing import Any

import numpy as np

from xpu.core import arrays
from xpu.interop import array, dlpack_adapter, numpy_adapter

# A library's array can only be met once the caller has imported it, so xpu never does.
_LIBRARIES = (("torch", "Tensor"), ("cupy", "ndarray"))


def _find(value: Any) -> arrays.ArrayAdapter | None:
    if isinstance(value, np.ndarray):
        return numpy_adapter.ADAPTER
    if isinstance(value, array.Array):
        return array.ADAPTER
    for library, array_type in _LIBRARIES:
        if isinstance(value, getattr(sys.modules.get(library), array_type, ())):
            return importlib.import_module(f"xpu.interop.{library}_adapter").ADAPTER  # type: ignore[no-any-return]
    return dlpack_adapter.ADAPTER if hasattr(value, "__dlpack__") else None


arrays.finders.append(_find)
