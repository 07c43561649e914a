"""What xpu needs to know about a library of arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from xpu.arrays.view import Memory, Shape, View
from xpu.errors import OutOfMemory

if TYPE_CHECKING:
    from xpu.runtime.device import Device


def allocated(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (MemoryError, RuntimeError) as refusal:  # torch raises the latter
        raise OutOfMemory.after(refusal) from refusal


class Kind(ABC):
    prefers_cpu = False  # whether its host arrays stay on a CPU unless a device is named

    @abstractmethod
    def read(self, name: str, array: Any) -> View:
        """View an argument without copying it."""

    @abstractmethod
    def empty(self, model: Memory, device: Device, shape: Shape, dtype: str, order: Shape) -> View:
        """Memory for a result that is to be like `model`, with its axes in `order`."""

    def export(self, view: View, model: Memory, device: Device) -> Any:
        """The caller's object for a finished result from `empty`."""
        return view.memory.array

    def reinterpret(self, array: Any, view: View) -> Any | None:
        """`array` in the dtype of `view`, which splits or joins its last axis, if it can be."""
        return None

    def stream(self, memory: Memory) -> int | None:
        """The stream on which work on a device array may still be under way."""
        return None

    def written(self, array: Any) -> None:  # noqa: B027 (most libraries need not be told)
        """Note that xpu has written to the array."""


class ReplayKind(Kind):
    """A library whose arrays are quick to tell apart and to make, so that calls can be replayed."""

    alignment = 64  # New arrays have it, and no choice of a kernel looks at more of an address.

    @abstractmethod
    def signature(self, array: Any) -> Hashable:
        """All that `read` sees of an array, except its address."""

    @abstractmethod
    def pointer(self, array: Any) -> int: ...

    @abstractmethod
    def maker(self, model: Any, shape: Shape, dtype: str, order: Shape) -> Callable[[], Any]:
        """A function that allocates such an array on the device of `model`."""

    def empty(self, model: Memory, device: Device, shape: Shape, dtype: str, order: Shape) -> View:
        return self.read("the result", allocated(self.maker(model.array, shape, dtype, order)))


class StreamKind(ReplayKind):
    """A library with a current stream and an allocator that is ordered by it.

    Calls on its device arrays run on that stream and do not wait.
    """

    @abstractmethod
    def stream_getter(self, model: Any) -> Callable[[], int]:
        """A function that gives the current stream on the device of `model`."""

    def stream(self, memory: Memory) -> int | None:
        return self.stream_getter(memory.array)()
