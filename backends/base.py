"""What every backend provides: a probe, a compiler and a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostBytes: TypeAlias = NDArray[np.uint8]
Handle: TypeAlias = Any  # device memory: an integer pointer, or a driver's buffer object
Function: TypeAlias = Any
Event: TypeAlias = Any
Shape3: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Facts:
    """What the driver says about a device."""

    name: str
    arch: str
    driver: str
    is_cpu: bool
    memory: int
    max_allocation: int
    max_group: int
    units: int  # multiprocessors or cores
    features: frozenset[str] = frozenset()  # those that do not follow from `arch`


class Declared(NamedTuple):
    """A kernel's parameter, as its source spells it."""

    type: str  # of a pointer, what it points at
    is_pointer: bool
    is_const: bool


class Boxes(NamedTuple):
    """A kernel argument that lets a copy engine fetch boxes of bytes. Axes go innermost first."""

    argument: int  # the position of the pointer to their memory
    offset: int
    shape: Shape3
    strides: tuple[int, int]  # of the outer two axes; each steps over all of the axis before it
    box: Shape3


class Compiler(Protocol):
    @property
    def name(self) -> str:
        """The compiler and its version, for people."""

    @property
    def identity(self) -> str:
        """Everything but the source that the binary depends on: version, flags and target."""

    def compile(self, source: str) -> bytes:
        """Compile a source that includes nothing, or raise CompileError."""


class Relaunch(Protocol):
    def __call__(self, stream: int, pointers: Sequence[int]) -> None:
        """Repeat a launch, with these in place of its non-null pointer arguments."""


class Queue(ABC):
    """An ordered line of work. Only `wait` blocks."""

    @abstractmethod
    def upload(self, target: Handle, offset: int, source: HostBytes) -> None: ...

    @abstractmethod
    def download(self, target: HostBytes, source: Handle, offset: int) -> None: ...

    @abstractmethod
    def launch(
        self, function: Function, grid: Shape3, block: Shape3, arguments: Sequence[Handle | bytes]
    ) -> Relaunch | None:
        """Launch `grid` groups. Bytes are passed by value, and None is a null pointer."""

    @abstractmethod
    def mark(self) -> Event:
        """An event that completes after everything queued so far."""

    @abstractmethod
    def follow(self, event: Event) -> None:
        """Hold later work back until an event of another queue completes."""

    @abstractmethod
    def wait(self, event: Event | None = None) -> None:
        """Block until one of this queue's events, or all of its work, is complete."""

    def publish(self, shared: Handle) -> None:
        """Make what kernels wrote to memory from `Hardware.share` visible to the host."""
        raise NotImplementedError


class Hardware(ABC):
    """One device. Apart from `facts` and `compiler`, use it between `enter` and `leave`."""

    facts: Facts
    compiler: Compiler
    share_alignment = 16  # of host memory, for `share` to use it without a copy

    def enter(self) -> Any:
        """Make the device current in this thread. The result goes to `leave`."""
        return None

    def leave(self, previous: Any) -> None:  # noqa: B027 (not every driver has a current device)
        """Give the thread back the device that it had before `enter`."""

    @abstractmethod
    def load(self, binary: bytes, name: str) -> Function: ...

    @abstractmethod
    def allocate(self, size: int) -> tuple[Handle, int]:
        """New memory and its address. A buffer object has a made-up, aligned address."""

    @abstractmethod
    def free(self, handle: Handle) -> None: ...

    @abstractmethod
    def pin(self, size: int) -> HostBytes:
        """Host memory that copies reach without blocking. It lasts as long as the process."""

    @abstractmethod
    def queue(self, stream: int | None = None) -> Queue:
        """The queue on a caller's stream, or on xpu's own."""

    @abstractmethod
    def copy_queue(self) -> Queue:
        """A second queue of xpu's own, so that uploads overlap kernels."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block until every stream of the device, the caller's too, is idle."""

    def declared(self, source: str, name: str) -> list[Declared] | None:
        """A kernel's parameters, where its language cannot find them by itself."""
        return None

    def specialised(self, function: Function, shared: int) -> Function:
        """A kernel for the feature `wgmma`, which gets `shared` bytes and may take `Boxes`.

        It may start before the kernel ahead of it ends, and must itself wait for that one.
        """
        raise NotImplementedError

    def shifted(self, handle: Handle, offset: int) -> Handle | None:
        """A handle to the same memory from `offset` on, if the driver has such a thing."""
        return None if offset else handle

    def share(self, host: HostBytes, writable: bool) -> Handle:
        """Let kernels use host memory in place, on devices with the feature `zerocopy`."""
        raise NotImplementedError


class Backend(Protocol):
    REMEDY: str  # how to get the backend, for a user who has none of its devices

    def probe(self) -> Sequence[Hardware]:
        """At least one device, or a DeviceError that says why there is none."""
