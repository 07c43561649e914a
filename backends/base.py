"""What every backend provides: a probe, a compiler and a driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostBytes: TypeAlias = NDArray[np.uint8]
# Each driver has its own types for these, which callers only hand back to it.
Function: TypeAlias = Any
Event: TypeAlias = Any
Shape3: TypeAlias = tuple[int, int, int]
Step: TypeAlias = Callable[[list[int], int], None]  # takes each slot's address, and a stream

POINTER = 0  # in a Signature, in place of a size


@dataclass(frozen=True)
class DeviceInfo:
    """What the driver says about a device."""

    name: str
    arch: str
    driver: str
    is_cpu: bool
    memory: int  # in bytes; for a CPU, no more than its container allows
    max_allocation: int
    max_group: int
    units: int  # multiprocessors or cores
    smem_bytes: int = 32 << 10  # for one group
    features: frozenset[str] = frozenset()  # those that do not follow from `arch`


class Declared(NamedTuple):
    """A kernel's parameter, as its source spells it."""

    type: str  # of a pointer, what it points at
    is_pointer: bool
    is_const: bool


class Signature(NamedTuple):
    """How a kernel is called."""

    sizes: tuple[int, ...]  # of each parameter in bytes, or POINTER
    takes_offsets: bool = False  # on OpenCL, in a last parameter, one for each pointer
    tensor_maps: int = 0  # as last parameters
    smem_bytes: int = 0  # bytes of dynamic shared memory
    dependent: bool = False  # It may start early, and itself waits for the kernel before it.


class TensorMap(NamedTuple):
    """Lets a copy engine fetch boxes of bytes. Axes go innermost first."""

    pointer: int  # which of the launch's pointers it starts at
    shape: Shape3
    strides: tuple[int, int]  # of the outer two axes; each steps over all of the axis before it
    box: Shape3


class StreamedWeight(NamedTuple):
    """What a kernel reads once, and no kernel writes."""

    pointer: int  # its position among the launch's pointers
    num_bytes: int


class Launch(NamedTuple):
    function: Function
    grid: Shape3
    block: Shape3
    pointers: tuple[tuple[int, int], ...]  # a slot, and an offset from its address
    values: bytes  # the other parameters, one after another
    tensor_maps: tuple[TensorMap, ...] = ()
    # Without `has_pointers`: the bytes used around each pointer, and whether they are written.
    extents: tuple[tuple[int, int, bool], ...] = ()
    weight: StreamedWeight | None = None  # See xpu/runtime/prefetch.py.

    def located(self, addresses: Sequence[int]) -> list[int]:
        return [addresses[slot] + offset for slot, offset in self.pointers]


class Compiler(Protocol):
    @property
    def name(self) -> str:
        """The compiler and its version, for people."""

    @property
    def identity(self) -> str:
        """Everything but the source that the binary depends on: version, flags and target."""

    def compile(self, source: str) -> bytes:
        """Compile a source that includes nothing, or raise CompileError."""


class Driver(ABC):
    """One device. Apart from `info` and `compiler`, use it between `enter` and `leave`.

    Memory is named by its address, which is made up where a driver has only buffer objects. With
    the feature `zerocopy`, a launch may also point at host memory, and is complete when it returns.
    """

    info: DeviceInfo
    compiler: Compiler
    has_pointers = True
    unrolls = False  # whether its functions are a `streams.PackedFunction`
    survives_fork = False

    def require_usable(self) -> None:
        """Raise if the versions of the driver and its compiler rule it out. It builds nothing."""

    def compiler_for(self, isa: str) -> Compiler:
        """For a variant's instruction set, where a device has several."""
        return self.compiler

    @property
    def stream(self) -> int:
        """xpu's own."""
        return 0

    def enter(self) -> object:
        """Make the device current in this thread. A true result has to go to `leave`."""
        return None

    def leave(self, previous: object) -> None:
        """Give the thread back the device that it had before `enter`."""

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self.enter()
        try:
            yield
        finally:
            self.leave(previous)

    @abstractmethod
    def load(self, binary: bytes, name: str, signature: Signature) -> Function: ...

    def max_group_of(self, function: Function) -> int:
        """A kernel's own limit, which may be below the device's."""
        return self.info.max_group

    def declared(self, source: str, name: str) -> list[Declared] | None:
        """A kernel's parameters, where its language cannot find them by itself."""
        return None

    @abstractmethod
    def launch(self, launches: Sequence[Launch], addresses: list[int], stream: int) -> None:
        """Queue them in order. `addresses` has one for each slot."""

    def graph(self, launches: Sequence[Launch]) -> Step:
        """For launching them often, with mostly the same addresses, in one thread at a time."""
        return partial(self.launch, launches)

    def is_capturing(self, stream: int) -> bool:
        """Whether the caller is recording the stream into a graph of their own."""
        return False

    def require_callers_streams(self) -> None:
        """Raise if other libraries' streams would mean nothing to this driver."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Memory that is claimed now, so that no launch can fail for lack of it."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that could be allocated right now. What xpu's own pool keeps is not free."""

    @abstractmethod
    def pin(self, size: int) -> HostBytes:
        """Host memory that copies reach without blocking. It lasts as long as the process."""

    @abstractmethod
    def upload(self, target: int, source: HostBytes, stream: int) -> None: ...

    @abstractmethod
    def download(self, target: HostBytes, source: int, stream: int) -> None: ...

    # A driver whose launches and copies are complete when they return needs none of the rest.

    def record_event(self, stream: int) -> Event:
        """An event that completes after everything queued so far."""
        return None

    def wait_event(self, stream: int, event: Event) -> None:
        """Hold a stream's later work back until an event of another one completes."""

    def synchronize_event(self, event: Event) -> None:
        """Block until it completes."""

    def synchronize(self, stream: int | None = None) -> None:
        """Block until a stream is idle, or every stream of the device, the caller's too."""


class Backend(Protocol):
    REMEDY: str  # how to get the backend, for a user who has none of its devices

    def probe(self) -> Sequence[Driver]:
        """At least one device, or a DeviceError that says why there is none."""
