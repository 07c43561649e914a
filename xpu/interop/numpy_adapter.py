"""NumPy arrays, memory maps included."""

import os
import sys
from typing import Any

import numpy as np

from xpu.core.arrays import Allocator, ArrayAdapter, Description
from xpu.core.view import ALIGNMENT, Buffer, Shape, View, host_view
from xpu.runtime import host_memory


class NumpyAdapter(ArrayAdapter):
    def read(self, name: str, array: Any) -> View:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
        return host_view(name, array, self)

    def describe(self, array: Any) -> tuple[Description, int]:
        address, where = host_memory.address_of(array), os.environ.get("XPU_DEVICE")
        rest = type(array), array.dtype, array.flags.writeable, address % ALIGNMENT, where
        return (array.shape, array.strides, True, rest), address

    def allocator(self, model: Buffer, device: Any, dtype: str, order: Shape) -> Allocator:
        return host_memory.allocator(dtype, order)

    def reinterpret(self, array: Any, view: View) -> Any:
        return view.numpy()


ADAPTER = NumpyAdapter()
