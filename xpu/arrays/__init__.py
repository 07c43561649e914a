"""NumPy, torch, CuPy and DLPack arrays in; the caller's type out."""

import importlib
import sys
from typing import Any

import numpy as np

from xpu.arrays import array, dlpack_kind
from xpu.arrays.kind import Kind
from xpu.arrays.numpy_kind import NUMPY
from xpu.arrays.view import View, host_view

# A library's array can only be met once the caller has imported it, so xpu never does.
_LIBRARIES = (("torch", "Tensor", "torch_kind"), ("cupy", "ndarray", "cupy_kind"))


def kind_of(value: Any) -> Kind | None:
    """The kind of an array, or None for anything else."""
    if isinstance(value, np.ndarray):
        return NUMPY
    if isinstance(value, array.Array):
        return array.KIND
    for library, array_type, module in _LIBRARIES:
        if isinstance(value, getattr(sys.modules.get(library), array_type, ())):
            kind: Kind = importlib.import_module(f"xpu.arrays.{module}").KIND
            return kind
    return dlpack_kind.KIND if hasattr(value, "__dlpack__") else None


def is_dask(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def stand_in(value: Any) -> Any:
    """For a Dask array, zeros of its shape and dtype that take no memory. Else the value."""
    if not is_dask(value):
        return value
    if np.isnan(value.shape).any():
        raise ValueError("a Dask array has blocks of unknown size; call its compute_chunk_sizes()")
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def read(name: str, value: Any) -> View:
    """View an array or a NumPy scalar that was passed as the argument `name`."""
    if isinstance(value, np.generic):
        return host_view(name, np.asarray(value))
    kind = kind_of(value)
    if kind is None:
        raise TypeError(
            f"{name} must be a NumPy, torch, CuPy or DLPack array, not {type(value).__name__}; "
            f"convert it with np.asarray({name}, dtype=...)"
        )
    view = kind.read(name, value)
    if not view.on_host and not view.is_aligned(view.itemsize):
        raise ValueError(
            f"{name} is device memory at addresses that are not multiples of its element size, "
            "which a GPU cannot read; copy its bytes to an aligned array"
        )
    return view
