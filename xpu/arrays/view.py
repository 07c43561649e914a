"""Every array, whoever owns it, as a strided view of host or device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xpu import dtypes

if TYPE_CHECKING:
    from xpu.arrays.kind import Kind

Shape = tuple[int, ...]


@dataclass(slots=True, eq=False)
class Memory:
    address: int
    owner: Any  # keeps the memory alive
    handle: Any = None  # what a kernel is given; None for host memory
    home: str | None = None  # the id of the device on which a device array lives
    kind: Kind | None = None  # None for Python values and NumPy scalars
    array: Any = None  # the caller's own object
    writable: bool = True


@dataclass(slots=True, eq=False)
class View:
    """Offset and strides are in bytes. A view is never changed once it is made."""

    memory: Memory
    offset: int
    shape: Shape
    strides: Shape
    dtype: str
    swapped: bool = False  # in the other byte order; host memory only
    constant: int | None = None  # the bits of a single value that reaches kernels by value

    @property
    def itemsize(self) -> int:
        return dtypes.SIZES[self.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    @property
    def on_host(self) -> bool:
        return self.memory.handle is None

    @property
    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape, self.itemsize)
        return all(
            n == 1 or s == d for n, s, d in zip(self.shape, self.strides, dense, strict=True)
        )

    def is_aligned(self, alignment: int) -> bool:
        """Whether every element's address is a multiple of `alignment`."""
        strides = (s for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        return math.gcd(self.address, *strides) % alignment == 0

    def span(self) -> tuple[int, int]:
        """The addresses of the first byte, and of the one after the last."""
        if not self.size:
            return self.address, self.address
        reaches = [(n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def axis_order(self) -> Shape:
        """The axes from outermost to innermost in memory. Those that do not move stay put."""
        moving = [d for d in range(self.ndim) if self.shape[d] > 1 and self.strides[d]]
        ranked = iter(sorted(moving, key=lambda d: -abs(self.strides[d])))
        return tuple(next(ranked) if d in moving else d for d in range(self.ndim))

    def relaid(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(
            self.memory,
            self.offset + shift,
            tuple(shape),
            tuple(strides),
            self.dtype,
            self.swapped,
            self.constant,
        )

    def retyped(self, dtype: str) -> View:
        """The same addresses, read as another type."""
        return View(self.memory, self.offset, self.shape, self.strides, dtype, self.swapped)

    def broadcast_to(self, shape: Shape) -> View:
        kept = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self.relaid(shape, [0] * (len(shape) - self.ndim) + kept)

    def unbroadcast(self) -> View:
        """Each distinct element once."""
        shape = [n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True)]
        return self.relaid(shape, self.strides)

    def permuted(self, axes: Sequence[int]) -> View:
        """These axes in this order. An axis that is left out is held at index 0."""
        return self.relaid([self.shape[d] for d in axes], [self.strides[d] for d in axes])

    def narrowed(self, axis: int, start: int, extent: int) -> View:
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return self.relaid(shape, self.strides, start * self.strides[axis])

    def with_axis(self, axis: int, extent: int = 1, stride: int = 0) -> View:
        shape = (*self.shape[:axis], extent, *self.shape[axis:])
        return self.relaid(shape, (*self.strides[:axis], stride, *self.strides[axis:]))

    def blocked(self, axis: int, start: int, blocks: int, extent: int) -> View:
        """An axis, from `start`, as two: `blocks` blocks of `extent` elements."""
        inner = self.narrowed(axis, start, extent)
        return inner.with_axis(axis, blocks, extent * self.strides[axis])

    def raw(self) -> NDArray[Any]:
        """Host memory as unsigned integers of the elements' size and byte order."""
        bits = np.dtype(f"u{self.itemsize}")
        if not self.size:
            return np.empty(self.shape, bits)
        data, stored = (self.address, not self.memory.writable), bits
        if self.swapped:
            stored = bits.newbyteorder()
        return np.asarray(_Exposed(self.memory, data, self.shape, self.strides, stored.str))

    def numpy(self) -> NDArray[Any]:
        """Host memory as a NumPy array: a view, unless its bytes have to be swapped."""
        return self.raw().astype(f"u{self.itemsize}", copy=False).view(dtypes.to_numpy(self.dtype))

    def assign(self, values: NDArray[Any]) -> None:
        """Fill host memory from values of the same dtype."""
        self.raw()[...] = values.view(f"u{self.itemsize}")


class _Exposed:
    def __init__(
        self, owner: Any, data: tuple[int, bool], shape: Shape, strides: Shape | None, typestr: str
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": data,
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }


def bytes_at(address: int, size: int, owner: Any, writable: bool) -> NDArray[np.uint8]:
    return np.asarray(_Exposed(owner, (address, not writable), (size,), None, "|u1"))


def dense_strides(shape: Shape, itemsize: int, order: Shape | None = None) -> Shape:
    """The strides of an array without gaps whose axes lie in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def host_view(name: str, array: NDArray[Any], kind: Kind | None = None) -> View:
    dtype = dtypes.of_array(name, array.dtype.name)
    memory = Memory(array.ctypes.data, array, None, None, kind, array, array.flags.writeable)
    return View(memory, 0, array.shape, array.strides, dtype, not array.dtype.isnative)
