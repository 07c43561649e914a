"""JAX arrays, and those of any other DLPack producer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from xpu.arrays import dlpack
from xpu.arrays.array import Array
from xpu.arrays.kind import Kind
from xpu.arrays.numpy_kind import host_empty
from xpu.arrays.view import Memory, Shape, View

if TYPE_CHECKING:
    from xpu.runtime.device import Device

DEFAULT_STREAM = 0


class DLPackKind(Kind):
    """A result takes the producer's type through its array-API namespace.

    A producer without one gets a NumPy array on the host, and an `xpu.Array` on a GPU.
    """

    prefers_cpu = True

    def read(self, name: str, array: Any) -> View:
        view = dlpack.import_view(name, array)
        view.memory.kind = self
        return view

    def empty(self, model: Memory, device: Device, shape: Shape, dtype: str, order: Shape) -> View:
        row_major = tuple(range(len(shape)))  # the one layout that every consumer takes
        if model.home is None:
            return host_empty(shape, dtype, row_major)
        return device._empty(shape, dtype, row_major)

    def export(self, view: View, model: Memory, device: Device) -> Any:
        result = view.memory.array if model.home is None else Array._of(view, device)
        if not hasattr(model.array, "__array_namespace__"):
            return result
        namespace = model.array.__array_namespace__()
        if model.home is None:
            return namespace.asarray(result, device=model.array.device)
        return namespace.from_dlpack(result)

    def stream(self, memory: Memory) -> int:
        return DEFAULT_STREAM


KIND = DLPackKind()
