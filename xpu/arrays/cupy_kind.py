"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import cupy

from xpu import dtypes
from xpu.arrays.kind import StreamKind
from xpu.arrays.view import Memory, Shape, View

_GPU_BACKEND = "hip" if cupy.cuda.runtime.is_hip else "cuda"


class CupyKind(StreamKind):
    def read(self, name: str, array: Any) -> View:
        dtype = dtypes.of_array(name, array.dtype.name)
        if not array.dtype.isnative:
            raise TypeError(f"{name} is a device array in foreign byte order; swap it on the host")
        pointer, home = array.data.ptr, f"{_GPU_BACKEND}:{array.device.id}"
        memory = Memory(pointer, array, pointer, home, self, array)
        return View(memory, 0, array.shape, array.strides, dtype)

    def reinterpret(self, array: Any, view: View) -> Any:
        return cupy.ndarray(view.shape, view.dtype, array.data, view.strides)

    def signature(self, array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.data.device_id

    def pointer(self, array: Any) -> int:
        return int(array.data.ptr)

    def maker(self, model: Any, shape: Shape, dtype: str, order: Shape) -> Callable[[], Any]:
        index, element = model.device.id, dtypes.to_numpy(dtype)
        stored = [shape[axis] for axis in order]
        back = [order.index(axis) for axis in range(len(order))]

        def make() -> Any:
            with cupy.cuda.Device(index):
                return cupy.empty(stored, element).transpose(back)

        return make

    def stream_getter(self, model: Any) -> Callable[[], int]:
        index = model.device.id
        return lambda: int(cupy.cuda.get_current_stream(index).ptr)


KIND = CupyKind()
