"""JAX arrays, and those of any other DLPack producer."""

from collections.abc import Callable
from typing import Any

from xpu.core.arrays import Allocator, ArrayAdapter
from xpu.core.view import Buffer, Shape, View
from xpu.interop import array, capsules
from xpu.runtime import host_memory

DEFAULT_STREAM = 0


class DLPackAdapter(ArrayAdapter):
    """A result takes the producer's type through its array-API namespace.

    A producer without one gets a NumPy array on the host, and an `xpu.Array` on a GPU.
    """

    prefers_cpu = row_major = True

    def read(self, name: str, producer: Any) -> View:
        view = capsules.import_view(name, producer)
        view.buffer.adapter = self
        return view

    def allocator(self, model: Buffer, device: Any, dtype: str, order: Shape) -> Allocator:
        if model.on_host:
            return host_memory.allocator(dtype, order)
        return array.ADAPTER.allocator(model, device, dtype, order)

    def export(self, result: Any, model: Any) -> Any:
        if not hasattr(model, "__array_namespace__"):
            return result
        if isinstance(result, array.Array):
            return model.__array_namespace__().from_dlpack(result)
        return model.__array_namespace__().asarray(result, device=model.device)

    def stream_getter(self, buffer: Buffer) -> Callable[[], int]:
        return lambda: DEFAULT_STREAM


ADAPTER = DLPackAdapter()
