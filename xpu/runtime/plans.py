"""What one call did, and that as a plan which can be carried out again on other arrays."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from xpu.arrays.kind import ReplayKind, StreamKind, allocated
from xpu.arrays.view import Memory, Shape, View, bytes_at
from xpu.backends.base import Function, Relaunch, Shape3
from xpu.quantized import Quantized
from xpu.runtime import discovery
from xpu.runtime.device import Site
from xpu.runtime.pool import Lease

ALIGNMENT = 16  # of shared regions. A call's key tells its arrays' addresses apart up to this.

_local = threading.local()


class Launch(NamedTuple):
    function: Function
    grid: Shape3
    block: Shape3
    arguments: Sequence[Any]
    relaunch: Relaunch | None


class Recording:
    """A context whose first Call fills it. `close` is called only if that call can be repeated."""

    def __init__(self) -> None:
        self.allocations: list[tuple[View, Shape]] = []  # with the order of their axes
        self.launches: list[Launch] = []
        self.written: list[Memory] = []  # of the caller's arrays
        self.claimed = self.closed = self.read_values = False

    def __enter__(self) -> Recording:
        _local.recording = self
        return self

    def __exit__(self, *exception: object) -> None:
        _local.recording = None

    def close(self, site: Site, model: Memory, operands: Mapping[str, View]) -> None:
        self.site, self.model, self.operands = site, model, operands
        memories = (view.memory for view in operands.values() if view.memory.kind)
        self.closed = all(memory.owner is memory.array for memory in memories)

    def plan(self, given: list[Any], result: Any) -> Plan | None:
        if not self.closed or self.read_values or not self.launches:
            return None
        try:
            return (StreamPlan if self.model.home else HostPlan)(self, given, result)
        except KeyError:  # It used memory that is neither an argument, a result nor scratch.
            return None


def claim_recording() -> Recording | None:
    current: Recording | None = getattr(_local, "recording", None)
    if current is None or current.claimed:
        return None
    current.claimed = True
    return current


def note_value_read() -> None:
    """The host has read an array's element, which may be another one next time."""
    if (current := getattr(_local, "recording", None)) is not None:
        current.read_values = True


class Plan:
    """A recording without its memory. Slots number the arguments' arrays, then the allocations."""

    def __init__(self, record: Recording, given: list[Any], result: Any) -> None:
        kind, model = record.model.kind, record.model.array
        assert isinstance(kind, ReplayKind)
        made = [view for view, _ in record.allocations]
        self._slots = {id(a): k for k, a in enumerate(given + [v.memory.array for v in made])}
        self._pointer = kind.pointer
        self._makers = [
            kind.maker(model, v.shape, v.dtype, order) for v, order in record.allocations
        ]
        self._written = [(memory.kind, self._slot(memory)) for memory in record.written]
        self._result = _rebuilder(result, self._slots)
        self._spans = {  # from each array's pointer
            self._slot(view.memory): [end - view.memory.address for end in view.span()]
            for view in (*record.operands.values(), *made)
            if view.memory.kind
        }

    def _slot(self, memory: Memory) -> int:
        return self._slots[id(memory.array)]

    def applies(self, pointers: list[int]) -> bool:
        """False where arrays come near each other, which the full checks then look into."""
        raise NotImplementedError

    def _launch(self, objects: list[Any], pointers: list[int]) -> None:
        raise NotImplementedError

    def run(self, objects: list[Any], pointers: list[int]) -> Any:
        for make in self._makers:
            objects.append(array := allocated(make))
            pointers.append(self._pointer(array))
        self._launch(objects, pointers)
        for kind, slot in self._written:
            kind.written(objects[slot])  # type: ignore[union-attr]
        return self._result(objects)


class StreamPlan(Plan):
    """Launches on the caller's stream, which nobody waits for."""

    def __init__(self, record: Recording, given: list[Any], result: Any) -> None:
        super().__init__(record, given, result)
        assert isinstance(record.model.kind, StreamKind)
        self._enter, self._leave = record.site.hardware.enter, record.site.hardware.leave
        self._stream = record.model.kind.stream_getter(record.model.array)
        self._launches = [
            (
                each.relaunch,
                _picker([self._slot(a) for a in each.arguments if isinstance(a, Memory)]),
            )
            for each in record.launches
        ]
        self._out = self._slot(record.operands["out"].memory) if "out" in record.operands else None

    def applies(self, pointers: list[int]) -> bool:
        if self._out is None:
            return True
        low, high = (pointers[self._out] + reach for reach in self._spans[self._out])
        return all(
            pointers[slot] + last <= low or high <= pointers[slot] + first
            for slot, (first, last) in self._spans.items()
            if slot != self._out and slot < len(pointers)
        )

    def _launch(self, objects: list[Any], pointers: list[int]) -> None:
        stream = self._stream()
        previous = self._enter()
        try:
            for relaunch, pick in self._launches:
                relaunch(stream, pick(pointers))  # type: ignore[misc]
        finally:
            self._leave(previous)


class HostPlan(Plan):
    """Launches on a CPU: each array is shared whole, and the call waits once."""

    def __init__(self, record: Recording, given: list[Any], result: Any) -> None:
        super().__init__(record, given, result)
        self._site = record.site
        self._shared: dict[int, bool] = {}  # by slot: whether it is written
        self._scratch: dict[int, int] = {}  # by a key that is no slot: its size
        self._launches = [
            each._replace(
                arguments=[self._key(a) if isinstance(a, Memory) else a for a in each.arguments]
            )
            for each in record.launches
        ]

    def _key(self, memory: Memory) -> int:
        if isinstance(memory.owner, Lease):
            self._scratch[-id(memory)] = memory.owner.block.size
            return -id(memory)
        members = memory.owner if isinstance(memory.owner, list) else [memory]
        slot = self._slot(members[0])
        low, high = self._region(slot, members[0].address)
        is_whole = low == memory.address and high - low <= self._site.hardware.facts.max_allocation
        if not is_whole or any(self._slot(member) != slot for member in members):
            raise KeyError(slot)
        self._shared[slot] = self._shared.get(slot, False) or memory.writable
        return slot

    def _region(self, slot: int, pointer: int) -> tuple[int, int]:
        first, last = self._spans[slot]
        return (pointer + first) // ALIGNMENT * ALIGNMENT, pointer + last

    def applies(self, pointers: list[int]) -> bool:
        regions = sorted(self._region(k, p) for k, p in enumerate(pointers) if k in self._spans)
        return all(high <= low for (_, high), (low, _) in itertools.pairwise(regions))

    def _launch(self, objects: list[Any], pointers: list[int]) -> None:
        discovery.require_own_drivers()
        hardware = self._site.hardware
        leases = {key: self._site.pool.take(size) for key, size in self._scratch.items()}
        handles = {key: lease.block.handle for key, lease in leases.items()}
        for slot, writable in self._shared.items():
            low, high = self._region(slot, pointers[slot])
            handles[slot] = hardware.share(
                bytes_at(low, high - low, objects[slot], writable), writable
            )
        queue = hardware.queue()
        try:
            for function, grid, block, arguments, _ in self._launches:
                queue.launch(
                    function, grid, block, [handles[a] if type(a) is int else a for a in arguments]
                )
            for slot, writable in self._shared.items():
                if writable:
                    queue.publish(handles[slot])
        finally:
            queue.wait()


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _rebuilder(result: Any, slots: Mapping[int, int]) -> Callable[[list[Any]], Any]:
    """A function from the arrays of a replayed call to its result."""
    if result is None:
        return lambda arrays: None
    if isinstance(result, tuple):
        return _picker([slots[id(part)] for part in result])
    if not isinstance(result, Quantized):
        return itemgetter(slots[id(result)])
    make, size = Quantized._trusted, result.block_size
    values, scale = slots[id(result.values)], slots[id(result.scale)]
    if result.zero_point is None:
        return lambda arrays: make(arrays[values], arrays[scale], None, size)
    zero_point = slots[id(result.zero_point)]
    return lambda arrays: make(arrays[values], arrays[scale], arrays[zero_point], size)
