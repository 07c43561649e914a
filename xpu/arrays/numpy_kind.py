"""NumPy arrays, memory maps included."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from xpu import dtypes
from xpu.arrays import recycling
from xpu.arrays.kind import ReplayKind
from xpu.arrays.view import Shape, View, host_view


class NumpyKind(ReplayKind):
    alignment = 16  # Only CPU kernels are replayed on these.

    def read(self, name: str, array: Any) -> View:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
        return host_view(name, array, self)

    def signature(self, array: Any) -> Hashable:
        where = os.environ.get("XPU_DEVICE")
        return array.dtype, array.shape, array.strides, array.flags.writeable, where

    def pointer(self, array: Any) -> int:
        return int(array.ctypes.data)

    def maker(self, model: Any, shape: Shape, dtype: str, order: Shape) -> Callable[[], Any]:
        return partial(_empty, shape, dtype, order)

    def reinterpret(self, array: Any, view: View) -> Any:
        return view.numpy()


NUMPY = NumpyKind()


def host_empty(shape: Shape, dtype: str, order: Shape) -> View:
    return host_view("the result", _empty(shape, dtype, order), NUMPY)


def _empty(shape: Shape, dtype: str, order: Shape) -> Any:
    stored, element = [shape[axis] for axis in order], dtypes.to_numpy(dtype)
    if recycling.SMALLEST <= (size := math.prod(shape) * element.itemsize) <= recycling.LARGEST:
        array = recycling.host_bytes(size).view(element).reshape(stored)
    else:
        array = np.empty(stored, element)
    if list(order) != sorted(order):
        array = array.transpose(np.argsort(order))
    return array
