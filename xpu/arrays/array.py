"""xpu's own array, which stays on a device between calls."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xpu import dtypes
from xpu.arrays import dlpack
from xpu.arrays.kind import Kind
from xpu.arrays.view import Memory, Shape, View

if TYPE_CHECKING:
    from xpu.runtime.device import Device


class Array:
    """An array on a device, from `xpu.asarray` or from an op on such arrays.

    Its values are always complete: an op that writes one waits for the device.
    """

    __slots__ = ("__weakref__", "_device", "_view")
    _view: View
    _device: Device

    def __init__(self) -> None:
        raise TypeError("make an xpu.Array with xpu.asarray(x, device=...)")

    @classmethod
    def _of(cls, view: View, device: Device) -> Array:
        array = object.__new__(cls)
        array._view, array._device = view, device
        return array

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self._view.dtype)

    @property
    def device(self) -> Device:
        return self._device

    def __repr__(self) -> str:
        return f"xpu.Array(shape={self.shape}, dtype={self.dtype}, device={self.device.id!r})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d xpu.Array has no length")
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> Array:
        """A view of one row or of a slice of rows."""
        view, indices = self._view, range(len(self))
        if isinstance(rows, slice):
            chosen, stride = indices[rows], view.strides[0]
            shape, strides = (
                (len(chosen), *view.shape[1:]),
                (chosen.step * stride, *view.strides[1:]),
            )
            view = view.relaid(shape, strides, chosen.start * stride if chosen else 0)
        elif hasattr(rows, "__index__"):
            row = indices[operator.index(rows)]
            view = view.narrowed(0, row, 1).permuted(range(1, view.ndim))
        else:
            raise TypeError("an xpu.Array takes one row index or slice; for more, np.asarray it")
        return Array._of(view, self._device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self._view.on_host:
            return np.array(self._view.numpy(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device.id} reaches NumPy only as a copy")
        from xpu.ops.transfer import to_host  # the ops are built on arrays

        return np.asarray(to_host(KIND.read("the array", self)).numpy(), dtype)

    def __reduce__(self) -> Any:
        """Pickling and deep copies go by value, to the device of the same id."""
        return _restore, (np.array(self), self.device.id)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._view.on_host:
            return dlpack.CPU, 0
        backend, _, index = self.device.id.partition(":")
        if backend not in dlpack.DEVICE_TYPES:
            raise BufferError(f"DLPack cannot share an array on {self.device.id}; use np.asarray")
        return dlpack.DEVICE_TYPES[backend], int(index)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("an xpu.Array is shared in place; copy or move it after importing")
        self._device._lend(self._view.memory)
        return dlpack.export_view(self._view, device, max_version)


def _restore(values: NDArray[Any], device: str) -> Any:
    from xpu.ops.transfer import asarray

    return asarray(values, device=device)


class ArrayKind(Kind):
    def read(self, name: str, array: Array) -> View:
        view, held = array._view, array._view.memory
        home = array.device.id
        memory = Memory(held.address, held.owner, held.handle, home, self, array, held.writable)
        return View(memory, view.offset, view.shape, view.strides, view.dtype)

    def empty(self, model: Memory, device: Device, shape: Shape, dtype: str, order: Shape) -> View:
        return device._empty(shape, dtype, order)

    def export(self, view: View, model: Memory, device: Device) -> Array:
        return Array._of(view, device)

    def reinterpret(self, array: Array, view: View) -> Array:
        return Array._of(view, array.device)


KIND = ArrayKind()
