"""NumPy arrays, memory maps included."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from xpu import dtypes
from xpu.arrays import recycling
from xpu.arrays.kind import Kind
from xpu.arrays.view import Memory, Shape, View, host_view

if TYPE_CHECKING:
    from xpu.runtime.device import Device


class NumpyKind(Kind):
    def read(self, name: str, array: Any) -> View:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
        return host_view(name, array, self)

    def empty(self, model: Memory, device: Device, shape: Shape, dtype: str, order: Shape) -> View:
        return host_empty(shape, dtype, order)

    def reinterpret(self, array: Any, view: View) -> Any:
        return view.numpy()


NUMPY = NumpyKind()


def host_empty(shape: Shape, dtype: str, order: Shape) -> View:
    stored, element = [shape[axis] for axis in order], dtypes.to_numpy(dtype)
    if recycling.SMALLEST <= (size := math.prod(shape) * element.itemsize) <= recycling.LARGEST:
        array = recycling.host_bytes(size).view(element).reshape(stored)
    else:
        array = np.empty(stored, element)
    if list(order) != sorted(order):
        array = array.transpose(np.argsort(order))
    return host_view("the result", array, NUMPY)
